import { spawn } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { createInterface } from "node:readline";
import { Redis } from "ioredis";

export async function findFreePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address();
  await new Promise((resolve) => server.close(resolve));
  return port;
}

/** Starts a real server on loopback. It is killed when this process exits. */
export async function startRedis({ port, configFile, args = [] } = {}) {
  port ??= await findFreePort();
  const settings = ["--port", port, "--bind", "127.0.0.1", "--save", "", ...args].map(String);
  if (configFile) settings.unshift(configFile);
  const child = spawn(process.env.REDIS_SERVER ?? "redis-server", settings, {
    cwd: tmpdir(),
    stdio: ["ignore", "pipe", "inherit"],
  });
  const kill = () => child.kill("SIGKILL");
  process.once("exit", kill);
  const exited = once(child, "exit");
  const ready = new Promise((resolve) => {
    const lines = createInterface(child.stdout);
    lines.on(
      "line",
      (line) => /ready to accept connections|Sentinel ID is/i.test(line) && resolve(true),
    );
  });
  if ((await Promise.race([ready, exited])) !== true) throw new Error("redis-server did not start");
  return {
    port,
    url: `redis://127.0.0.1:${port}`,
    freeze: () => child.kill("SIGSTOP"),
    thaw: () => child.kill("SIGCONT"),
    async command(...commandArguments) {
      const client = new Redis(port, "127.0.0.1");
      return client.call(...commandArguments).finally(() => client.disconnect());
    },
    /** Returns the number of scripts executed. */
    async countScriptCalls() {
      const stats = await this.command("INFO", "commandstats");
      const counts = [...stats.matchAll(/cmdstat_eval\w*:calls=(\d+)/g)];
      return counts.reduce((sum, [, calls]) => sum + Number(calls), 0);
    },
    async stop() {
      process.off("exit", kill);
      kill();
      await exited;
    },
  };
}
