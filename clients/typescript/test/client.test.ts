import assert from "node:assert/strict";
import dns from "node:dns";
import { getEventListeners, once } from "node:events";
import { createServer, type AddressInfo } from "node:net";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { status } from "@grpc/grpc-js";

import { Client, type ChatOptions, type Stream } from "../src/index.js";
import { accepted, delta, lost, refusal, SEED, serve, usage, type Script } from "./scripted.js";

const WHOLE: Script = [accepted(), delta(0, "ab", true), usage];
const HANGING: Script = [accepted(), delta(0, "a"), delta(0, "b"), "hang"];
const OVERLOADED = refusal("RESOURCE_EXHAUSTED", "OVERLOADED");

async function read(stream: Stream, afterPiece = () => {}): Promise<string> {
  let text = "";
  for await (const piece of stream) {
    text += piece.text;
    afterPiece();
  }
  return text;
}

describe("resuming", () => {
  test("sends what each choice has had, and goes past replicas that refuse", async (t) => {
    const { client, requests } = await serve(t, [
      [accepted(), { case: "echo", value: { text: "p" } }, delta(0, "a"), delta(1, "x", true), lost],
      [refusal("FAILED_PRECONDITION", "FINGERPRINT_MISMATCH")],
      [accepted(), delta(0, "b"), lost],
      [accepted(), delta(0, "c", true), usage],
    ]);
    const answer = await client.generate("p", { n: 2, echo: true });
    assert.deepEqual([answer.choices.map((choice) => choice.text), answer.echo?.text], [["abc", "x"], "p"]);
    const { requestId, model, seed, resume } = requests[3]!;
    assert.deepEqual([requestId, model, seed, answer.seed], ["r1", "m", SEED, SEED]);
    assert.deepEqual([resume?.fingerprint, resume?.promptTokenIds, resume?.echoed], ["f1", [7, 8], true]);
    assert.deepEqual(
      resume?.choices.map((choice) => [String.fromCharCode(...choice.tokenIds), choice.finished]),
      [
        ["ab", false],
        ["x", true],
      ],
    );
  });

  const losses: Record<string, Script> = {
    "ends with no usage": [],
    "is cancelled by a server that stops": [{ code: status.CANCELLED }],
    "is reset by a proxy": [{ code: status.INTERNAL, details: "Received RST_STREAM with code 2" }],
  };
  for (const [name, ending] of Object.entries(losses)) {
    test(`takes over a stream that ${name}`, async (t) => {
      const { client } = await serve(t, [[accepted(), delta(0, "-"), ...ending], WHOLE]);
      assert.equal(await read(await client.chatStream("Hi")), "-ab");
    });
  }

  test("is not changed by what the caller does with its options and pieces", async (t) => {
    const { client, requests } = await serve(t, [[accepted(), delta(0, "a"), lost], WHOLE]);
    const stop = ["."];
    const stream = await client.generateStream("p", { stop });
    stop.pop();
    for await (const piece of stream) piece.tokenIds.pop();
    assert.deepEqual([requests[1]?.stop, requests[1]?.resume?.choices[0]?.tokenIds], [["."], [97]]);
  });

  test("stops after three resumes", async (t) => {
    const { client, requests } = await serve(t, [[accepted(), delta(0, "a"), lost]]);
    await assert.rejects(client.chat("Hi"), { code: "UNAVAILABLE", message: /3 resumes/ });
    assert.equal(requests.length, 4);
  });

  test("needs a fingerprint, and a fault of the replica", async (t) => {
    const { client, requests } = await serve(t, [
      [accepted(""), lost],
      [accepted(), refusal("INTERNAL", "INTERNAL")],
      WHOLE,
    ]);
    await assert.rejects(client.chat("Hi"), { code: "UNAVAILABLE" });
    await assert.rejects(client.chat("Hi"), { code: "INTERNAL" });
    assert.equal(requests.length, 2);
  });

  test("ends at the client's deadline, or when aborted", async (t) => {
    const script = [[accepted(), lost], [OVERLOADED]];
    const timed = await serve(t, script, { timeoutMs: 300 });
    await assert.rejects(timed.client.chat("Hi"), { code: "DEADLINE_EXCEEDED" });
    const aborted = await serve(t, script);
    await assert.rejects(aborted.client.chat("Hi", { signal: AbortSignal.timeout(300) }), { name: "TimeoutError" });
  });
});

describe("offering", () => {
  test("tries three times, and reports the most hopeful refusal", async (t) => {
    const { client, requests } = await serve(t, [[refusal("NOT_FOUND", "MODEL_NOT_FOUND")], [OVERLOADED], [lost]]);
    await assert.rejects(client.chat("Hi"), { code: "RESOURCE_EXHAUSTED", reason: "OVERLOADED" });
    assert.equal(requests.length, 3);
  });

  test("goes past more replicas that only say that they are not ready", async (t) => {
    const unready = [refusal("UNAVAILABLE", "UNAVAILABLE")];
    const { client } = await serve(t, [unready, unready, unready, unready, WHOLE, unready]);
    assert.equal((await client.chat("Hi")).text, "ab");
    await assert.rejects(client.chat("Hi"), { code: "UNAVAILABLE" });
  });

  test("tries a request that is too large once", async (t) => {
    const { client, requests } = await serve(t, [[{ code: status.RESOURCE_EXHAUSTED }]]);
    await assert.rejects(client.chat("Hi"), { code: "INVALID_ARGUMENT", reason: "REQUEST_TOO_LARGE" });
    assert.equal(requests.length, 1);
  });
});

describe("finding", { timeout: 30_000 }, () => {
  test("a replica that comes into DNS later gets calls, and a lookup that fails changes nothing", async (t) => {
    const [old, added] = [await serve(t, [WHOLE]), await serve(t, [WHOLE])];
    let known = "old.test";
    t.mock.method(dns.promises, "lookup", async (host: string) => {
      if (host !== known) throw new Error(`There is no ${host}.`);
      return [{ address: "127.0.0.1", family: 4 }];
    });
    const client = new Client(`old.test:${old.port}, added.test:${added.port}`);
    const nowhere = new Client("nowhere.test:1");
    t.after(() => [client, nowhere].forEach((each) => each.close()));
    await assert.rejects(nowhere.chat("Hi"), { code: "UNAVAILABLE", message: /no nowhere.test/ });

    await client.chat("Hi");
    assert.deepEqual([old.requests.length, added.requests.length], [1, 0]);
    known = "added.test";
    while (!added.requests.length) await Promise.all([client.chat(`Hi ${old.requests.length}`), sleep(20)]);
    const before = old.requests.length;
    while (old.requests.length === before) await client.chat(`Ho ${added.requests.length}`);
  });

  test("a conversation keeps its replica until that is much busier", async (t) => {
    const pair = [await serve(t, [HANGING]), await serve(t, [HANGING])];
    const client = new Client(pair.map(({ port }) => `127.0.0.1:${port}`).join());
    t.after(() => client.close());
    const most = () => Math.max(...pair.map(({ requests }) => requests.splice(0).length));
    for (let call = 0; call < 40; call++) (await client.chatStream("Hi")).cancel();
    assert.equal(most(), 40);
    await Promise.all(Array.from({ length: 40 }, () => client.chatStream("Hi")));
    assert.equal(most(), 31);
  });

  test("a replica that takes a connection and says nothing holds up neither a call nor a resume", async (t) => {
    const frozen = createServer((socket) => t.after(() => socket.destroy())).listen(0, "127.0.0.1");
    await once(frozen, "listening");
    const { port, server } = await serve(t, [HANGING]);
    const client = new Client(`127.0.0.1:${(frozen.address() as AddressInfo).port}, 127.0.0.1:${port}`);
    t.after(() => (client.close(), frozen.close()));
    const stream = await client.chatStream("Hi");

    let now = Date.now();
    t.mock.method(Date, "now", () => (now += 1000));
    server.forceShutdown();
    await assert.rejects(read(stream), { code: "UNAVAILABLE", message: /in time/ });
    await assert.rejects(client.chat("Hi"), { code: "UNAVAILABLE", message: /10 seconds/ });
  });
});

describe("stopping", { timeout: 10_000 }, () => {
  test("an abort throws its reason, before any piece that is still in the buffer", async (t) => {
    const { client, endings } = await serve(t, [HANGING]);
    const controller = new AbortController();
    const abort = t.mock.fn(() => controller.abort(new RangeError("Enough.")));
    await assert.rejects(read(await client.chatStream("Hi", { signal: controller.signal }), abort), RangeError);
    assert.equal(abort.mock.callCount(), 1);
    await endings[0];
    await assert.rejects(client.models({ signal: controller.signal }), RangeError);
  });

  test("`cancel` ends a loop that waits, without an error or a resume", async (t) => {
    const { client, requests, endings } = await serve(t, [[accepted(), "hang"]]);
    const stream = await client.chatStream("Hi");
    const reading = read(stream);
    stream.cancel();
    assert.equal(await reading, "");
    await endings[0];
    assert.equal(requests.length, 1);
  });

  test("leaving a loop cancels the call, even before the first piece", async (t) => {
    const { client, endings } = await serve(t, [HANGING]);
    for await (const _ of await client.chatStream("Hi")) break;
    await (await client.chatStream("Hi"))[Symbol.asyncIterator]().return?.();
    assert.equal((await Promise.all(endings)).length, 2);
  });

  test("closing fails the open calls and the later ones", async (t) => {
    const { client } = await serve(t, [HANGING]);
    const closed = { code: "UNAVAILABLE", message: /closed/ };
    await assert.rejects(
      read(await client.chatStream("Hi"), () => client.close()),
      closed,
    );
    await assert.rejects(client.chat("Hi"), closed);
  });

  test("a signal that many calls share keeps no listeners", async (t) => {
    const { client } = await serve(t, [WHOLE, [OVERLOADED]]);
    const { signal } = new AbortController();
    await client.chat("Hi", { signal });
    await assert.rejects(client.chat("Hi", { signal }), { reason: "OVERLOADED" });
    await assert.rejects(client.models({ signal }), { code: "UNIMPLEMENTED" });
    assert.deepEqual(getEventListeners(signal, "abort"), []);
  });
});

describe("arguments", () => {
  test("an answer's message is a turn of the next chat, and zeros are sent", async (t) => {
    const toolCalls = [{ id: "c1", name: "f", arguments: "{}" }];
    const { client, requests } = await serve(t, [[accepted(), { case: "delta", value: { toolCalls } }, usage]]);
    const { message, toolCalls: made } = await client.chat("Hi", { toolName: "f", tenant: "t" });
    assert.deepEqual([made, requests[0]?.tenant], [[{ index: 0, ...toolCalls[0] }], "t"]);
    assert.deepEqual(message, { role: "assistant", content: "", reasoning: "", toolCalls });
    await client.chat([message], { temperature: 0, seed: 0, stop: "end", logitBias: { 5: -100 } });
    const { input, temperature, seed, stop, logitBias, topP } = requests[1]!;
    assert.deepEqual([temperature, seed, stop, logitBias, topP], [0, 0n, ["end"], { 5: -100 }, undefined]);
    assert.equal(input.case === "chat" && input.value.messages[0]?.toolCalls[0]?.id, "c1");
  });

  test("a turn may hold images, as bytes or as addresses", async (t) => {
    const { client, requests } = await serve(t, [WHOLE]);
    const content = ["See", { image: Buffer.from([1, 2]) }, { image: new URL("https://images.example/a.png") }];
    await client.chat([{ role: "user", content }]);
    const { input } = requests[0]!;
    const parts = input.case === "chat" ? input.value.messages[0]!.content.map(({ part }) => part) : [];
    const sources = parts.map((part) => String(part.case === "image" ? part.value.source.value?.at(1) : part.value));
    assert.deepEqual(sources, ["See", "2", "t"]);
  });

  test("what cannot be sent is refused by name", async (t) => {
    const { client, requests } = await serve(t, [WHOLE]);
    const bad: [unknown, ChatOptions, string][] = [
      ["Hi", { seed: 2 ** 53 }, "seed"],
      ["Hi", { seed: 2n ** 63n }, "seed"],
      ["Hi", { maxTokens: 1.5 }, "max_tokens"],
      ["Hi", { stopTokenIds: [2 ** 31] }, "stop_token_ids"],
      ["Hi", { regex: "a", choices: ["a"] }, "output_format"],
      [[{ role: "toString" }], {}, "chat.messages[0].role"],
      [[{ role: "user", content: [{ text: "Hi" }] }], {}, "chat.messages[0].content"],
    ];
    for (const [messages, options, field] of bad) {
      await assert.rejects(client.chat(messages as string, options), { code: "INVALID_ARGUMENT", field });
    }
    assert.equal(requests.length, 0);
  });

  test("a timeout may be of any length, but must be a number", async (t) => {
    const { client } = await serve(t, [WHOLE]);
    assert.equal((await client.chat("Hi", { timeoutMs: Number.MAX_SAFE_INTEGER })).text, "ab");
    await assert.rejects(client.chat("Hi", { timeoutMs: 0 }), { code: "DEADLINE_EXCEEDED" });
    await assert.rejects(client.chat("Hi", { timeoutMs: NaN }), /timeoutMs/);
  });

  test("a bad address, key or certificate is refused at once, without showing the key", () => {
    for (const address of ["", "localhost", "http://127.0.0.1:8000", "grpc://a:1", "a:1,", "a:99999"]) {
      assert.throws(() => new Client(address), /HOST:PORT/);
    }
    assert.throws(() => new Client(undefined, { apiKey: "secret\n" }), /^TypeError: (?!.*secret)/s);
    assert.throws(() => new Client(undefined, { tls: { ca: "ca.pem" } }), /tls\.ca/);
  });
});
