/** The connection to the replicas at an address, and one call's use of it. */

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

import { fromBinary, type DescMethod, type MessageShape } from "@bufbuild/protobuf";
import * as grpc from "@grpc/grpc-js";

import { BALANCER, TOUR_ID, TOURS, type Tour } from "./balancer.js";
import { TokenportError } from "./errors.js";
import { targetOf } from "./finder.js";
import { fromStatus, isRefusal } from "./status.js";
import { credentials } from "./tls.js";
import type { CallOptions, ClientOptions } from "./types.js";

const CHANNEL_OPTIONS: grpc.ChannelOptions = {
  "grpc.service_config": JSON.stringify({ loadBalancingConfig: [{ [BALANCER]: {} }] }),
  "grpc.service_config_disable_resolution": 1,
  "grpc.max_receive_message_length": -1, // a long prompt's logprobs pass the default of 4 MiB
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 500,
  "grpc.dns_min_time_between_resolutions_ms": 1000,
  "grpc.enable_http_proxy": 0, // a machine's web proxy cannot reach its local servers
  "grpc.use_local_subchannel_pool": 1,
  // A frozen replica keeps its connections open, and only an unanswered ping gives it away.
  "grpc.keepalive_time_ms": 1000,
  "grpc.keepalive_timeout_ms": 3000,
};
const MOST_OFFERS = 3; // so that a request that kills its replica cannot kill them all
// gRPC for Node does not watch health, so a replica that starts or stops is still offered calls.
const MOST_OFFERS_TO_THE_UNREADY = 12;
const CONNECT_MS = 10_000; // gRPC for Node would wait for ever at a replica that takes a connection and says nothing
const FOREVER_MS = 2 ** 31; // no timer waits this long, and gRPC ends the process over a deadline that it cannot write

export class Channel {
  readonly transport: grpc.Client;
  readonly metadata = new grpc.Metadata();
  readonly calls = new Set<Call>();
  readonly tours = new Map<string, Tour>();
  readonly #timeoutMs: number | undefined;
  #closed = false;

  constructor(address: string, { apiKey, tls, timeoutMs }: ClientOptions) {
    if (apiKey) {
      // gRPC's own complaint would show the key.
      if (!/^[!-~]+$/.test(apiKey)) throw new TypeError("A key must be printable ASCII without spaces.");
      this.metadata.set("authorization", `Bearer ${apiKey}`);
    }
    const { target, options, hostsOf } = targetOf(address);
    const allOptions = { ...CHANNEL_OPTIONS, ...options, [TOURS]: this.tours };
    this.transport = new grpc.Client(target, credentials(tls, hostsOf), allOptions);
    this.#timeoutMs = timeoutMs;
  }

  /** The caller must end the call. `key` is its conversation's, if it has one. */
  begin({ signal, timeoutMs = this.#timeoutMs }: CallOptions, key?: Buffer): Call {
    signal?.throwIfAborted();
    if (this.#closed) throw closed();
    const ms = timeoutMs ?? Infinity;
    if (typeof ms !== "number" || Number.isNaN(ms)) throw new TypeError("timeoutMs must be a number.");
    return new Call(this, ms < FOREVER_MS ? Date.now() + ms : Infinity, signal, key);
  }

  get connecting(): boolean {
    const state = this.transport.getChannel().getConnectivityState(true);
    return state === grpc.connectivityState.IDLE || state === grpc.connectivityState.CONNECTING;
  }

  close(): void {
    this.#closed = true;
    for (const call of this.calls) call.end(closed());
    this.transport.close();
  }
}

/** What the attempts at one request share: a deadline, and the ways to stop early. */
export class Call {
  readonly #channel: Channel;
  readonly #id = randomUUID();
  readonly #deadline: number;
  readonly #signal: AbortSignal | undefined;
  readonly #onAbort = () => this.end(this.#signal?.reason);
  #attempt: grpc.Call | undefined;
  #ended: { reason: unknown } | undefined;

  constructor(channel: Channel, deadline: number, signal: AbortSignal | undefined, key: Buffer | undefined) {
    this.#channel = channel;
    this.#deadline = deadline;
    this.#signal = signal;
    signal?.addEventListener("abort", this.#onAbort);
    channel.calls.add(this);
    channel.tours.set(this.#id, { key, tried: [] });
  }

  /** Cancels whatever is open. Those who wait for it get `reason`. */
  end(reason?: unknown): void {
    this.#ended ??= { reason };
    this.#attempt?.cancel();
    this.#signal?.removeEventListener("abort", this.#onAbort);
    this.#channel.calls.delete(this);
    this.#channel.tours.delete(this.#id);
  }

  throwIfEnded(): void {
    if (this.#ended) throw this.#ended.reason;
  }

  async pause(ms: number): Promise<void> {
    await sleep(Math.max(0, Math.min(ms, this.#deadline - Date.now())));
  }

  /** One attempt, in place of the last. A unary answer is a stream of one message. */
  async *attempt<M extends DescMethod>(method: M, request: Uint8Array): AsyncGenerator<MessageShape<M["output"]>> {
    await this.#connect();
    this.throwIfEnded();
    this.#attempt?.cancel();
    const metadata = this.#channel.metadata.clone();
    metadata.set(TOUR_ID, this.#id);
    const messages = (this.#attempt = this.#channel.transport.makeServerStreamRequest(
      `/${method.parent.typeName}/${method.name}`,
      (bytes: Uint8Array) => Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length),
      (bytes) => fromBinary(method.output, bytes),
      request,
      metadata,
      { deadline: this.#deadline },
    ));
    try {
      for await (const message of messages) {
        this.throwIfEnded();
        yield message;
      }
    } catch (error) {
      this.throwIfEnded();
      throw fromStatus(error as grpc.ServiceError);
    }
    this.throwIfEnded();
  }

  /** Offers a request to one replica after another, until one takes it. An invalid one is offered once. */
  async offer<T>(attempt: () => Promise<T>): Promise<T> {
    await this.#connect();
    const errors: TokenportError[] = [];
    for (let offers = 0; offers < MOST_OFFERS && errors.length < MOST_OFFERS_TO_THE_UNREADY;) {
      try {
        return await attempt();
      } catch (error) {
        this.throwIfEnded();
        if (!(error instanceof TokenportError) || rank(error) < 0) throw error;
        errors.push(error);
        if (!(error.code === "UNAVAILABLE" && isRefusal(error))) offers += 1;
      }
    }
    throw errors.sort((a, b) => rank(a) - rank(b))[0];
  }

  /** Waits until one replica has connected, or all have failed to. */
  async #connect(): Promise<void> {
    for (const giveUpAt = Date.now() + CONNECT_MS; ; await this.pause(5)) {
      this.throwIfEnded();
      if (Date.now() >= this.#deadline) throw new TokenportError("DEADLINE_EXCEEDED", "The call ran out of time.");
      if (!this.#channel.connecting) return;
      if (Date.now() >= giveUpAt) {
        throw new TokenportError("UNAVAILABLE", `No model server connected within ${CONNECT_MS / 1000} seconds.`);
      }
    }
  }
}

export function cutShort(): TokenportError {
  return new TokenportError("UNAVAILABLE", "The stream ended before its answer did.");
}

/** The failures that another replica may not share, the most hopeful first. Any other is -1. */
function rank(error: TokenportError): number {
  return ["OVERLOADED", "UNAVAILABLE", "MODEL_NOT_FOUND"].indexOf(error.reason);
}

function closed(): TokenportError {
  return new TokenportError("UNAVAILABLE", "The client has been closed.");
}
