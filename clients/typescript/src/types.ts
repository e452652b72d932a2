/** What a caller passes in and gets back. The comments in inference.proto give each option's range and default. */

export interface ClientOptions {
  /** Goes with every call. */
  apiKey?: string;
  /** Encrypts the calls. `{}` trusts the public authorities. */
  tls?: TlsOptions;
  /** For each call that has none of its own. */
  timeoutMs?: number;
  /** Whether an answer whose replica is lost goes on at another. The default is true. */
  resume?: boolean;
}

/** PEM text, not paths. `ca` has signed the server's certificate; `cert` and `key` are the caller's, for mutual TLS. */
export interface TlsOptions {
  ca?: string | Uint8Array;
  cert?: string | Uint8Array;
  key?: string | Uint8Array;
}

export interface CallOptions {
  /** Stops the work. The call then throws the signal's reason. */
  signal?: AbortSignal;
  /** Limits the whole call: its retries, its resumes and the length of its stream. */
  timeoutMs?: number;
}

export interface ModelOptions extends CallOptions {
  /** The default is the server's first model. */
  model?: string;
}

/** A JSON Schema. */
export type JsonSchema = { readonly [keyword: string]: unknown };

/** An option that is absent takes the model's default. */
export interface AnswerOptions extends ModelOptions {
  maxTokens?: number;
  minTokens?: number;
  n?: number;
  stop?: string | readonly string[];
  stopTokenIds?: readonly number[];
  ignoreEos?: boolean;
  temperature?: number;
  topP?: number;
  topK?: number;
  minP?: number;
  presencePenalty?: number;
  frequencyPenalty?: number;
  repetitionPenalty?: number;
  penaltyWindow?: number;
  logitBias?: Readonly<Record<number, number>>;
  /** Signed, of 64 bits. A `number` must be a safe integer. */
  seed?: bigint | number;
  logprobs?: number;
  echo?: boolean;
  addSpecialTokens?: boolean;
  skipSpecialTokens?: boolean;
  thinkingBudget?: number;
  requestId?: string;
  priority?: number;
  tenant?: string;
  cacheSalt?: string;
  /** The form of the answer. Give at most one of `jsonSchema`, `regex`, `choices` and `grammar`. */
  jsonSchema?: JsonSchema;
  regex?: string;
  choices?: readonly string[];
  grammar?: string;
  /** Refuse a schema that cannot be enforced in full. */
  strict?: boolean;
}

export interface GenerateOptions extends AnswerOptions {
  /** The text after the gap to fill. */
  suffix?: string;
}

export interface ChatOptions extends AnswerOptions {
  tools?: readonly Tool[];
  toolChoice?: "auto" | "none" | "required";
  /** The one tool that must be called. */
  toolName?: string;
  parallelToolCalls?: boolean;
  continueFinalMessage?: boolean;
  chatTemplateKwargs?: Readonly<Record<string, unknown>>;
}

export interface TokenizeOptions extends ModelOptions {
  addSpecialTokens?: boolean;
}

export interface EmbedOptions extends ModelOptions {
  dimensions?: number;
  /** Cut a text that is too long, instead of refusing it. */
  truncate?: boolean;
}

export interface RerankOptions extends ModelOptions {
  topN?: number;
  /** Cut a text that is too long, instead of refusing it. */
  truncate?: boolean;
}

/** One turn of a conversation. */
export interface Message {
  role: "system" | "user" | "assistant" | "tool";
  content?: string | readonly (string | Image)[];
  name?: string;
  toolCalls?: readonly ToolCall[];
  /** The call that a tool's turn answers. */
  toolCallId?: string;
  reasoning?: string;
}

/** A picture: the bytes of a PNG, JPEG, WebP or GIF file, or an address for the server to fetch. */
export interface Image {
  image: Uint8Array | URL;
  /** What a refusal calls it. */
  name?: string;
}

/** A function that the model may call. */
export interface Tool {
  name: string;
  description?: string;
  parameters?: JsonSchema;
  strict?: boolean;
}

export interface ToolCall {
  id: string;
  name: string;
  /** JSON text. */
  arguments: string;
}

/** A tool call, or in a stream its next piece: only the first has `id` and `name`. */
export interface ToolCallPart extends ToolCall {
  index: number;
}

/** One answer, or in a stream its next piece: only the last has a `finishReason`. */
export interface Choice {
  index: number;
  text: string;
  reasoning: string;
  toolCalls: ToolCallPart[];
  tokenIds: number[];
  logprobs: TokenLogprob[];
  finishReason: "stop" | "length" | "tool_calls" | undefined;
  stopString: string | undefined;
}

export interface TokenLogprob {
  tokenId: number;
  /** The token's bytes, which may be part of a character. */
  token: Uint8Array;
  /** A prompt's first token has none. */
  logprob: number | undefined;
  alternatives: TokenLogprob[];
}

/** The prompt, sent back. */
export interface Echo {
  text: string;
  logprobs: TokenLogprob[];
}

/** The cached tokens are among the prompt's, and the reasoning ones among the completion's. */
export interface Usage {
  promptTokens: number;
  completionTokens: number;
  cachedTokens: number;
  reasoningTokens: number;
}

/** A whole answer. */
export interface Answer {
  requestId: string;
  model: string;
  seed: bigint;
  /** The first choice's text. */
  text: string;
  /** The first choice's calls. */
  toolCalls: ToolCallPart[];
  /** The first choice as a turn, to append to the conversation. */
  message: Message;
  choices: Choice[];
  echo: Echo | undefined;
  usage: Usage;
}

/** The pieces of an accepted request's choices, which can be read once. Leaving the loop stops the work. */
export interface Stream extends AsyncIterable<Choice> {
  readonly requestId: string;
  readonly model: string;
  readonly seed: bigint;
  /** The prompt, if it was asked for. It arrives before the first piece. */
  readonly echo: Echo | undefined;
  /** Set once the stream has been read to its end. */
  readonly usage: Usage | undefined;
  /** Stops the work. A loop over the stream ends without an error. */
  cancel(): void;
}

/** A served model. Until it is loaded, only `name`, `state` and `parent` are known. */
export interface Model {
  name: string;
  state: "unloaded" | "loading" | "loaded" | "unloading" | "failed" | undefined;
  kind: "generation" | "embedding" | "reranking" | undefined;
  contextLength: number;
  device: string;
  dtype: string;
  quantization: string;
  /** For a LoRA, the model that it runs on. */
  parent: string;
  takesImages: boolean;
}

/** A document's position in the request, and its score. Higher is more relevant. */
export interface RankedDocument {
  index: number;
  score: number;
}
