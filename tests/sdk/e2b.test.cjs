// E2B's JavaScript SDK against the server. This is CommonJS, since only `require` looks in NODE_PATH.
const assert = require("node:assert/strict");
const { after, before, test } = require("node:test");
const { CommandExitError, NotFoundError, Sandbox, TimeoutError } = require("e2b");

let sandbox;
const out = async (script) => (await sandbox.commands.run(script)).stdout.trim();

before(async () => (sandbox = await Sandbox.create({ timeoutMs: 600_000, metadata: { client: "js" } })));
after(() => sandbox.kill());

test("commands", async () => {
  await assert.rejects(out("exit 3"), (error) => error instanceof CommandExitError && error.exitCode === 3);
  await assert.rejects(sandbox.commands.run("sleep 1000", { timeoutMs: 2000 }), TimeoutError);
  const cat = await sandbox.commands.run("cat", { background: true, stdin: true });
  await sandbox.commands.sendStdin(cat.pid, "é");
  await sandbox.commands.closeStdin(cat.pid);
  assert.equal((await cat.wait()).stdout, "é");
});

test("a terminal", async () => {
  let shown = "";
  const terminal = await sandbox.pty.create({ rows: 30, cols: 100, onData: (data) => (shown += Buffer.from(data)) });
  await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(shown, /30 100/);
});

test("files and a watch", async () => {
  await sandbox.files.makeDir("/tmp/d");
  const { promise, resolve } = Promise.withResolvers();
  const watch = await sandbox.files.watchDir("/tmp/d", resolve);
  await sandbox.files.write("/tmp/d/a b", "text");
  assert.equal((await promise).name, "a b");
  await watch.stop();
  await sandbox.files.rename("/tmp/d/a b", "/tmp/d/c");
  assert.deepEqual((await sandbox.files.list("/tmp/d")).map((entry) => entry.name), ["c"]);
  assert.equal(await sandbox.files.read("/tmp/d/c"), "text");
  await assert.rejects(sandbox.files.read("/tmp/d/a b"), NotFoundError);
});

test("a pause keeps the processes", async () => {
  const pid = await out("sleep 2000 >/dev/null 2>&1 & echo $!");
  await sandbox.pause();
  const [listed] = await Sandbox.list({ query: { metadata: { client: "js" } } }).nextItems();
  assert.equal(listed.state, "paused");
  await sandbox.connect();
  assert.equal(await out(`xargs -0 < /proc/${pid}/cmdline`), "sleep 2000");
});
