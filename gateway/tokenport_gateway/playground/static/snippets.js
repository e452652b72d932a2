// A request as code to paste elsewhere. The key is never written out: the code reads it from a variable.

const KEY_VARIABLE = "TOKENPORT_API_KEY";
const NOT_IN_THE_SDK = ["top_k", "min_p", "repetition_penalty", "thinking_budget"];

/** Each takes a chat completions request and `{ baseUrl, grpcAddress, grpcTls, needsKey }`. */
export const SNIPPETS = { curl, python, grpcurl };

function curl(request, { baseUrl, needsKey }) {
  const lines = [`curl --no-buffer ${shellWord(`${baseUrl}/chat/completions`)}`, "-H 'Content-Type: application/json'"];
  if (needsKey) lines.push(`-H "Authorization: Bearer $${KEY_VARIABLE}"`);
  return withInput([...lines, "-d @-"], { ...request, stream: true });
}

function grpcurl(request, { grpcAddress, grpcTls, needsKey }) {
  const lines = [grpcTls ? "grpcurl -d @" : "grpcurl -plaintext -d @"];
  if (needsKey) lines.push(`-H "authorization: Bearer $${KEY_VARIABLE}"`);
  lines.push(`${shellWord(grpcAddress)} tokenport.v1.InferenceService/GenerateStream`);
  return withInput(lines, grpcRequest(request));
}

function python(request, { baseUrl, needsKey }) {
  const entries = Object.entries({ ...request, stream: true });
  const keywords = entries.filter(([name]) => !NOT_IN_THE_SDK.includes(name));
  const extra = entries.filter(([name]) => NOT_IN_THE_SDK.includes(name));
  if (extra.length) keywords.push(["extra_body", Object.fromEntries(extra)]);
  const shown = request.tools ? "delta.content or delta.tool_calls" : "delta.content";
  return [
    ...(needsKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${json(baseUrl)}, api_key=${needsKey ? `os.environ["${KEY_VARIABLE}"]` : '"none"'})`,
    "stream = client.chat.completions.create(",
    ...keywords.map(([name, value]) => `    ${name}=${pythonValue(value, "    ")},`),
    ")",
    "for chunk in stream:",
    "    delta = chunk.choices[0].delta",
    `    print(${shown} or "", end="", flush=True)`,
    "",
  ].join("\n");
}

function grpcRequest(request) {
  const { messages, tools, tool_choice, parallel_tool_calls, ...outsideChat } = request;
  const { response_format, logprobs, top_logprobs, ...sameInBoth } = outsideChat;
  const chat = {
    messages: messages.map(({ role, content, tool_calls, ...rest }) => ({
      role: `ROLE_${role.toUpperCase()}`,
      content: Array.isArray(content) ? content.map(grpcPart) : [{ text: content }],
      tool_calls: tool_calls?.map((call) => ({ id: call.id, ...call.function })),
      ...rest,
    })),
    tools: tools?.map(({ function: { name, description, parameters, strict } }) => ({
      name,
      description,
      parameters: parameters && JSON.stringify(parameters),
      strict,
    })),
    tool_choice: tool_choice && `TOOL_CHOICE_${tool_choice.toUpperCase()}`,
    parallel_tool_calls,
  };
  const output_format = response_format && { json_schema: JSON.stringify(response_format.json_schema.schema) };
  return { ...sameInBoth, chat, logprobs: top_logprobs, output_format };
}

const grpcPart = ({ text, image_url }) => (image_url ? { image: { data: image_url.url.split(",")[1] } } : { text });

/** The shell expands nothing in a here-document whose word is quoted, and no line of JSON can be that word. */
const withInput = (lines, body) => `${lines.join(" \\\n  ")} <<'JSON'\n${json(body)}\nJSON\n`;

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** Also escapes what JSON allows, but a terminal would act on or a reader would not see. */
function json(value) {
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value, null, 2).replace(/[\u007f-\u009f\u2028-\u202e\u2066-\u2069]/g, escape);
}

function pythonValue(value, indent) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return json(value); // JSON's numbers and escapes are Python's too
  const inner = `${indent}    `;
  const [open, close, items] = Array.isArray(value)
    ? ["[", "]", value.map((item) => pythonValue(item, inner))]
    : ["{", "}", Object.entries(value).map(([key, item]) => `${json(key)}: ${pythonValue(item, inner)}`)];
  const line = open + items.join(", ") + close;
  if (line.length <= 80 && !line.includes("\n")) return line;
  return `${open}\n${items.map((item) => `${inner}${item},\n`).join("")}${indent}${close}`;
}
