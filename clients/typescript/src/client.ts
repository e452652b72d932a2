import type { DescMethod, MessageInitShape, MessageShape } from "@bufbuild/protobuf";

import { Channel, cutShort } from "./channel.js";
import { Generation } from "./generation.js";
import * as requests from "./requests.js";
import * as results from "./results.js";
import { conversationKey } from "./routing.js";
import { GenerateRequestSchema, InferenceService, type GenerateRequest } from "./tokenport/v1/inference_pb.js";
import type * as types from "./types.js";

const methods = InferenceService.method;

/**
 * A connection to the model servers at `HOST:PORT`, or at several joined by commas, made on the first call. A
 * conversation returns to the replica that holds its prefix, and an answer whose replica is lost goes on at another.
 * Failures are thrown as `TokenportError`.
 */
export class Client {
  readonly #channel: Channel;
  readonly #resume: boolean;

  constructor(address = "127.0.0.1:50051", options: types.ClientOptions = {}) {
    this.#channel = new Channel(address, options);
    this.#resume = options.resume ?? true;
  }

  /** Answers a conversation. A string is one turn of the user. */
  async chat(messages: string | readonly types.Message[], options: types.ChatOptions = {}): Promise<types.Answer> {
    return results.whole(await this.chatStream(messages, options));
  }

  /** Like `chat`, piece by piece. A refusal is thrown here, before any piece. */
  async chatStream(
    messages: string | readonly types.Message[],
    options: types.ChatOptions = {},
  ): Promise<types.Stream> {
    return this.#stream(requests.chat(messages, options), options);
  }

  /** Continues raw text or token ids. */
  async generate(prompt: string | readonly number[], options: types.GenerateOptions = {}): Promise<types.Answer> {
    return results.whole(await this.generateStream(prompt, options));
  }

  /** Like `generate`, piece by piece. A refusal is thrown here, before any piece. */
  async generateStream(prompt: string | readonly number[], options: types.GenerateOptions = {}): Promise<types.Stream> {
    return this.#stream(requests.generate(prompt, options), options);
  }

  /** Gives the token ids of raw text, or of a conversation as `chat` renders it. */
  async tokenize(prompt: string | readonly types.Message[], options: types.TokenizeOptions = {}): Promise<number[]> {
    const input =
      typeof prompt === "string"
        ? { case: "prompt" as const, value: prompt }
        : { case: "chat" as const, value: requests.conversation(prompt, {}) };
    return (await this.#unary(methods.tokenize, { ...options, input }, options)).tokenIds;
  }

  /** Gives the text of token ids, with control tokens spelled out. */
  async detokenize(tokenIds: readonly number[], options: types.ModelOptions = {}): Promise<string> {
    return (await this.#unary(methods.detokenize, { ...options, tokenIds: [...tokenIds] }, options)).text;
  }

  /** Gives a vector for each text. */
  async embed(texts: readonly string[], options: types.EmbedOptions = {}): Promise<number[][]> {
    const response = await this.#unary(methods.embed, { ...options, inputs: requests.texts(texts) }, options);
    return response.embeddings.map((embedding) => embedding.values);
  }

  /** Orders documents by their relevance to a query, best first. */
  async rerank(
    query: string,
    documents: readonly string[],
    options: types.RerankOptions = {},
  ): Promise<types.RankedDocument[]> {
    const request = { ...options, query, documents: requests.texts(documents) };
    return (await this.#unary(methods.rerank, request, options)).results.map(({ index, score }) => ({ index, score }));
  }

  /** Describes one replica's models, the default one first. */
  async models(options: types.CallOptions = {}): Promise<types.Model[]> {
    return (await this.#unary(methods.listModels, {}, options)).models.map(results.model);
  }

  /** Fails the open calls and disconnects. An idle client does not keep Node running. */
  close(): void {
    this.#channel.close();
  }

  #stream(request: GenerateRequest, options: types.CallOptions): Promise<types.Stream> {
    const bytes = requests.encode(GenerateRequestSchema, request); // first, since it refuses what is of a wrong type
    return Generation.start(this.#channel.begin(options, conversationKey(request)), request, bytes, this.#resume);
  }

  async #unary<M extends DescMethod>(
    method: M,
    request: MessageInitShape<M["input"]>,
    options: types.CallOptions,
  ): Promise<MessageShape<M["output"]>> {
    const bytes = requests.encode<M["input"]>(method.input, request);
    const call = this.#channel.begin(options);
    try {
      return await call.offer(async () => {
        let response: MessageShape<M["output"]> | undefined;
        for await (response of call.attempt(method, bytes)); // to the status, or the server sees a cancel
        if (!response) throw cutShort();
        return response;
      });
    } finally {
      call.end();
    }
  }
}
