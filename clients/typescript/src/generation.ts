/** One answer's pieces, from however many replicas it takes. */

import { create } from "@bufbuild/protobuf";

import { cutShort, type Call } from "./channel.js";
import { TokenportError } from "./errors.js";
import { encode } from "./requests.js";
import * as results from "./results.js";
import * as pb from "./tokenport/v1/inference_pb.js";
import type { Choice, Echo, Stream, Usage } from "./types.js";

const MOST_RESUMES = 3; // so that a request that kills its replica cannot kill them all
const RESUME_MS = 30_000; // how long a call that has lost its replica waits for another
const PAUSE_MS = 50;
const CANCELLED = Symbol("cancelled");

interface Begun {
  accepted: pb.Accepted;
  events: AsyncIterator<pb.GenerateStreamResponse>;
}

export class Generation implements Stream {
  readonly requestId: string;
  readonly model: string;
  readonly seed: bigint;
  echo: Echo | undefined;
  usage: Usage | undefined;
  readonly #call: Call;
  readonly #request: pb.GenerateRequest;
  /** What the caller has been given. With the request, that is all that another replica needs. */
  readonly #progress: pb.Resume | undefined;
  readonly #pieces: AsyncGenerator<Choice>;
  #events: Begun["events"];
  #resumes = 0;

  /** Resolves once a replica has accepted the request. From here on, the generation ends the call. */
  static async start(call: Call, request: pb.GenerateRequest, bytes: Uint8Array, resume: boolean): Promise<Generation> {
    try {
      return new Generation(call, request, await call.offer(() => begin(call, bytes)), resume);
    } catch (error) {
      call.end();
      throw error;
    }
  }

  private constructor(call: Call, request: pb.GenerateRequest, { accepted, events }: Begun, resume: boolean) {
    const { requestId, model, seed, fingerprint, promptTokenIds } = accepted;
    this.requestId = requestId;
    this.model = model;
    this.seed = seed;
    this.#call = call;
    this.#events = events;
    this.#request = { ...request, requestId, model, seed };
    if (resume && fingerprint) {
      const choices = Array.from({ length: request.n ?? 1 }, () => ({}));
      this.#progress = create(pb.ResumeSchema, { fingerprint, promptTokenIds, choices });
    }
    this.#pieces = this.#read();
  }

  [Symbol.asyncIterator](): AsyncIterator<Choice> {
    return {
      next: () => this.#pieces.next(),
      // A generator would put this off until its next piece came, and would skip its cleanup if it had not begun.
      return: () => (this.cancel(), this.#pieces.return(undefined)),
    };
  }

  cancel(): void {
    this.#call.end(CANCELLED);
  }

  async *#read(): AsyncGenerator<Choice> {
    try {
      while (!this.usage) {
        const { event } = await this.#next();
        if (event.case === "delta") {
          const made = this.#progress?.choices[event.value.index];
          if (made) {
            for (const id of event.value.tokenIds) made.tokenIds.push(id);
            made.finished ||= event.value.finishReason !== pb.FinishReason.UNSPECIFIED;
          }
          yield results.choice(event.value);
        } else if (event.case === "echo") {
          this.echo = results.echo(event.value);
        } else if (event.case === "usage") {
          this.usage = results.usage(event.value);
        }
      }
      await this.#events.next().catch(() => {}); // wait for the status, or the server sees a cancel
    } catch (error) {
      if (error !== CANCELLED) throw error;
    } finally {
      this.cancel();
    }
  }

  async #next(): Promise<pb.GenerateStreamResponse> {
    for (;;) {
      try {
        return await nextOf(this.#events);
      } catch (error) {
        this.#call.throwIfEnded();
        if (!(this.#progress && error instanceof TokenportError && error.code === "UNAVAILABLE")) throw error;
        await this.#resume({ ...this.#progress, echoed: this.echo !== undefined }, error);
      }
    }
  }

  async #resume(resume: pb.Resume, loss: TokenportError): Promise<void> {
    if (this.#resumes++ >= MOST_RESUMES) {
      const message = `The model server was lost, and the call has had its ${MOST_RESUMES} resumes.`;
      throw new TokenportError("UNAVAILABLE", message, { cause: loss });
    }
    const request = encode(pb.GenerateRequestSchema, { ...this.#request, resume });
    for (const giveUpAt = Date.now() + RESUME_MS; Date.now() < giveUpAt; await this.#call.pause(PAUSE_MS)) {
      try {
        this.#events = (await begin(this.#call, request)).events;
        return;
      } catch (error) {
        this.#call.throwIfEnded();
        if (!(error instanceof TokenportError) || error.code === "DEADLINE_EXCEEDED") throw error;
        loss = error; // The request was valid once, so any refusal is about this replica: its weights, limits or queue.
      }
    }
    const message = `The model server was lost, and no other took the call over in time. The last said: ${loss.message}`;
    throw new TokenportError("UNAVAILABLE", message, { cause: loss });
  }
}

async function begin(call: Call, request: Uint8Array): Promise<Begun> {
  const events = call.attempt(pb.InferenceService.method.generateStream, request);
  const { event } = await nextOf(events);
  if (event.case !== "accepted") throw new TokenportError("INTERNAL", "The stream did not begin with `accepted`.");
  return { accepted: event.value, events };
}

async function nextOf(events: Begun["events"]): Promise<pb.GenerateStreamResponse> {
  const next = await events.next();
  if (next.done) throw cutShort();
  return next.value;
}
