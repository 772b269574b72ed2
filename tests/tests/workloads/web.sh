# shellcheck shell=bash disable=SC2016
# nginx serves a published port, and Redis saves in the background and loads what it has saved.
NET=bridge start 'echo served > /var/www/html/page; nginx; cd /tmp; while :; do redis-server --save ""; done' -p 8080:80
await inside 'redis-cli ping'
inside 'redis-cli set key kept; redis-cli bgsave'
#> OK
#> Background saving started
await inside 'test -e /tmp/dump.rdb'
inside 'redis-cli shutdown nosave'
await inside 'redis-cli get key | grep kept'
between_steps curl
curl -sS 127.0.0.1:8080/page
#> served
inside 'nginx -s reload 2> /dev/null; echo again > /var/www/html/page'
between_steps curl
curl -sS 127.0.0.1:8080/page
#> again
