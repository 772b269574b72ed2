# shellcheck shell=bash disable=SC2016
# dockerd starts with its defaults, builds an image, and runs a container with a published port.
start_dockerd -p 8080:8080
inside 'docker info -f {{.Driver}}'
#> overlay2
inside 'mkdir /app; cd /app; cp /bin/busybox .
  printf "%s\n" "FROM scratch" "COPY busybox /" "RUN [\"/busybox\", \"sh\", \"-c\", \"echo built > /page\"]" > Dockerfile
  docker build -qt app . > /dev/null'
inside 'docker run -d --name app -p 8080:80 app /busybox httpd -f > /dev/null'
await curl -fsm 20 127.0.0.1:8080/page
between_steps curl
curl -sS 127.0.0.1:8080/page
#> built
