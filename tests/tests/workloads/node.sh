# shellcheck shell=bash disable=SC2016
# A node server answers late, runs a worker thread and WebAssembly, and sees a file change.
cat >server.js <<'JS'
const fs = require('fs'), {Worker} = require('worker_threads');
let changed = 'nothing';
fs.mkdirSync('/watched');
fs.watch('/watched', (_, name) => changed = name);
const pages = new WebAssembly.Memory({initial: 1, maximum: 65536}).grow(1);
fs.cpSync('/etc/default', '/copy', {recursive: true});
require('http').createServer((_, response) => {
  new Worker('require("worker_threads").parentPort.postMessage(6 * 7)', {eval: true})
    .on('message', answer => setTimeout(() => response.end(`${answer} ${pages} ${changed}\n`), 15000));
}).listen(80, () => fs.writeFileSync('/ready', ''));
JS
NET=bridge start 'exec node /server.js' -v "$PWD/server.js:/server.js" -p 8080:80 --annotation smolder.standby.after=5s
await inside 'test -e /ready'
inside 'touch /watched/file'
between_steps curl
curl -sS 127.0.0.1:8080
#> 42 1 file
