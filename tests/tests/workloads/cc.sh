# shellcheck shell=bash disable=SC2016
# make builds a C program, and then rebuilds only what has changed.
idle -w /src
inside 'printf "main: main.o answer.o\n" > Makefile; echo "int answer(void) { return 41; }" > answer.c
  printf "#include <stdio.h>\nint answer(void);\nint main(void) { printf(\"%%d\\\\n\", answer()); }\n" > main.c'
inside 'make -sj2; ./main'
#> 41
inside 'sed -i s/41/42/ answer.c; make | grep -c -- " -c "; ./main'
#> 1
#> 42
