# shellcheck shell=bash disable=SC2016
# Docker's files are on one of Smolder's volumes, so they fork and roll back with its running containers.
later 'smolder prune --all; smolder volume rm docker'
smolder volume create docker --size 1g >/dev/null
start_dockerd --annotation smolder.volume.docker=/var/lib/docker
inside 'tar cC /usr/bin busybox | docker import - app > /dev/null
  docker run -d --name app -p 8080:80 app /busybox sh -c "echo first > /page; exec /busybox httpd -f" > /dev/null'
page() { nerdctl exec "$1" busybox wget -qO- 127.0.0.1:8080/page; }
await page box
smolder checkpoint box serving >/dev/null
later 'nerdctl rm -fv twin'
smolder fork box twin >/dev/null
inside 'docker exec app /busybox sh -c "echo second > /page"'
page box
#> second
page twin
#> first
smolder rollback box serving >/dev/null
page box
#> first
