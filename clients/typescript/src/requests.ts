/** A caller's arguments, as protobuf requests. Only what cannot be sent is refused: the server checks the rest. */

import { create, toBinary, type DescMessage, type MessageInitShape } from "@bufbuild/protobuf";

import { invalid } from "./errors.js";
import * as pb from "./tokenport/v1/inference_pb.js";
import type { AnswerOptions, ChatOptions, GenerateOptions, Image, Message } from "./types.js";

type Input = MessageInitShape<typeof pb.GenerateRequestSchema>["input"];

const ROLES = { system: pb.Role.SYSTEM, user: pb.Role.USER, assistant: pb.Role.ASSISTANT, tool: pb.Role.TOOL };
const TOOL_CHOICES = { auto: pb.ToolChoice.AUTO, none: pb.ToolChoice.NONE, required: pb.ToolChoice.REQUIRED };

export function encode<D extends DescMessage>(schema: D, request: MessageInitShape<D>): Uint8Array {
  try {
    return toBinary(schema, create(schema, request));
  } catch (error) {
    // Protobuf names the field only inside its message.
    const [, field, problem] = /^cannot encode field \S+\.(\w+) to binary: (.*)/s.exec((error as Error).message) ?? [];
    throw field && problem ? invalid(field, problem) : error;
  }
}

export function generate(prompt: string | readonly number[], options: GenerateOptions): pb.GenerateRequest {
  if (typeof prompt === "string") return generation({ case: "prompt", value: prompt }, options);
  return generation({ case: "tokenIds", value: { ids: [...prompt] } }, options);
}

export function chat(messages: string | readonly Message[], options: ChatOptions): pb.GenerateRequest {
  return generation({ case: "chat", value: conversation(messages, options) }, options);
}

export function conversation(messages: string | readonly Message[], options: ChatOptions): pb.Chat {
  const turns: readonly Message[] = typeof messages === "string" ? [{ role: "user", content: messages }] : messages;
  const choice = named(TOOL_CHOICES, options.toolChoice ?? "auto", "chat.tool_choice");
  return create(pb.ChatSchema, {
    messages: turns.map((turn, index) => message(turn, `chat.messages[${index}]`)),
    tools: options.tools?.map((tool) => ({ ...tool, parameters: json(tool.parameters) })),
    toolChoice: options.toolName && choice !== pb.ToolChoice.NONE ? pb.ToolChoice.NAMED : choice,
    toolName: options.toolName,
    parallelToolCalls: options.parallelToolCalls,
    continueFinalMessage: options.continueFinalMessage,
    chatTemplateKwargs: json(options.chatTemplateKwargs),
  });
}

/** A lone string is one text, not a list of characters. */
export function texts(given: string | readonly string[]): string[] {
  return typeof given === "string" ? [given] : [...given];
}

function generation(input: Input, options: AnswerOptions): pb.GenerateRequest {
  // The options that are not named here are the request's own fields. They are copied, since a resume reads them again.
  return create(pb.GenerateRequestSchema, {
    ...options,
    input,
    stop: texts(options.stop ?? []),
    stopTokenIds: [...(options.stopTokenIds ?? [])],
    logitBias: { ...options.logitBias },
    seed: exactSeed(options.seed),
    outputFormat: outputFormat(options),
    resume: undefined,
  });
}

function exactSeed(seed: bigint | number | undefined): bigint | undefined {
  if (typeof seed !== "number") return seed;
  if (!Number.isSafeInteger(seed))
    throw invalid("seed", `${seed} is not a safe integer. Give a large one as a bigint.`);
  return BigInt(seed);
}

function outputFormat({ jsonSchema, regex, choices, grammar, strict }: AnswerOptions): pb.OutputFormat | undefined {
  const forms: pb.OutputFormat["format"][] = [];
  if (jsonSchema != null) forms.push({ case: "jsonSchema", value: JSON.stringify(jsonSchema) });
  if (regex != null) forms.push({ case: "regex", value: regex });
  if (choices != null) forms.push({ case: "choices", value: create(pb.ChoicesSchema, { values: texts(choices) }) });
  if (grammar != null) forms.push({ case: "grammar", value: grammar });
  if (forms.length > 1) throw invalid("output_format", `give only one of ${forms.map((f) => f.case).join(" and ")}`);
  return forms[0] && create(pb.OutputFormatSchema, { format: forms[0], strict });
}

function message({ role, content, toolCalls, ...rest }: Message, path: string): pb.Message {
  const parts: readonly (string | Image)[] = content == null ? [] : Array.isArray(content) ? content : [content];
  return create(pb.MessageSchema, {
    ...rest,
    role: named(ROLES, role, `${path}.role`),
    content: parts.map((each) => ({ part: part(each, `${path}.content`) })),
    toolCalls: toolCalls?.map((call) => ({ ...call })),
  });
}

function part(given: string | Image, path: string): pb.ContentPart["part"] {
  if (typeof given === "string") return { case: "text", value: given };
  const image = given?.image;
  if (!(image instanceof Uint8Array || image instanceof URL))
    throw invalid(path, "this must be a string, or a list of strings and { image: Uint8Array | URL }");
  // The bytes are copied, since a resume reads them again.
  const source: pb.Image["source"] =
    image instanceof URL ? { case: "url", value: image.href } : { case: "data", value: new Uint8Array(image) };
  return { case: "image", value: create(pb.ImageSchema, { source, name: given.name }) };
}

function named<K extends string, V>(table: Record<K, V>, name: K, field: string): V {
  if (!Object.hasOwn(table, name)) throw invalid(field, `'${name}' is not one of ${Object.keys(table).join(", ")}`);
  return table[name];
}

function json(value: object | undefined): string | undefined {
  return value && JSON.stringify(value);
}
