#!/usr/bin/env bash
# lab-images.sh DEBIAN_ROOT OUT: writes busybox.tar and python.tar, in `docker save` layout.
set -euo pipefail
debian=$1 out=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# save NAME COMMAND LAYER...: writes NAME.tar, an image with these layers and this default command.
save() {
  local name=$1 command=$2 layer ids=() files=()
  shift 2
  for layer; do
    ids+=("\"sha256:$(sha256sum <"$layer" | cut -c1-64)\"")
    files+=("\"$layer.gz\"")
    gzip -1n "$layer"
  done
  local IFS=,
  cat >config.json <<JSON
{"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": [${ids[*]}]},
 "config": {"Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"], "Cmd": ["$command"]}}
JSON
  echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"localhost/$name:lab\"], \"Layers\": [${files[*]}]}]" >manifest.json
  tar cf "$out/$name.tar" manifest.json config.json "${@/%/.gz}"
}

mkdir -p busybox/{bin,etc,root,home,var}
mkdir -m 1777 busybox/tmp
mv "$debian/usr/bin/busybox" busybox/bin/
chroot busybox /bin/busybox --list | grep -vx busybox | xargs -I{} ln -s busybox busybox/bin/{}
printf 'root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/home:/bin/false\n' >busybox/etc/passwd
printf 'root:x:0:\nnogroup:x:65534:\n' >busybox/etc/group
tar cf busybox.layer --numeric-owner -C busybox .
save busybox sh busybox.layer

# The tests use only git's main program. The rest goes, because each megabyte is slow to unpack under emulation.
rm -r "$debian"/usr/{lib/git-core,share/perl,lib/*/perl,lib/*/libperl.so*,bin/{scalar,git-shell}}
tar cf base.layer --numeric-owner -C "$debian" --exclude={./etc,'./dev/*','./usr/*/python3*'} .
tar cf etc.layer --numeric-owner -C "$debian" --exclude=./etc/{hostname,resolv.conf,apt} ./etc
(cd "$debian" && tar c --numeric-owner ./usr/*/python3*) >python.layer
save python python3 base.layer etc.layer python.layer
