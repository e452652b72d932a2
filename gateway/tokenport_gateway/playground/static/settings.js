// The settings form, as a chat completions request.

import { byId } from "./dom.js";

const ALTERNATIVES = 5;

/** A setting that cannot be sent. */
export class SettingError extends Error {
  constructor(field, problem) {
    super(`${field.labels[0].firstChild.textContent.trim()}: ${problem}`);
    this.field = field;
  }
}

/** An empty field is left out, and so takes the model's default. Throws SettingError. */
export function buildRequest(conversation) {
  const fields = byId("settings").elements;
  const system = fields.system.value.trim() ? [{ role: "system", content: fields.system.value }] : [];
  const request = { model: fields.model.value, messages: [...system, ...conversation] };
  for (const field of byId("sampling").elements) {
    if (!field.validity.valid) throw new SettingError(field, field.validationMessage);
    if (field.value) request[field.name] = field.valueAsNumber;
  }
  if (fields.colour.checked) Object.assign(request, { logprobs: true, top_logprobs: ALTERNATIVES });

  const schema = readJson(fields.schema, isObject, "give a JSON object.");
  if (schema) request.response_format = { type: "json_schema", json_schema: { name: "answer", schema } };
  const tools = readJson(fields.tools, isToolList, 'give a JSON list of objects that each have a "name".');
  if (tools?.length) {
    request.tools = tools.map((tool) => ({ type: "function", function: tool.function ?? tool }));
    // A forced call has been made once its results are given. Forcing another would never lead to an answer.
    const hasCalled = fields.tool_choice.value === "required" && conversation.at(-1).role === "tool";
    request.tool_choice = hasCalled ? "none" : fields.tool_choice.value;
    // A small model that is forced to call repeats its call, often until the context is full.
    if (request.tool_choice === "required") request.parallel_tool_calls = false;
  }
  return request;
}

const namedFields = () => [...byId("settings").elements].filter((field) => field.name);
const heldIn = (field) => (field.type === "checkbox" ? "checked" : "value");

/** What is in the form, by each field's name, valid or not. */
export const readSettings = () => Object.fromEntries(namedFields().map((field) => [field.name, field[heldIn(field)]]));

export function fillSettings(settings) {
  for (const field of namedFields()) if (field.name in settings) field[heldIn(field)] = settings[field.name];
}

function readJson(field, fits, advice) {
  const text = field.value.trim(); // which takes a byte-order mark too
  if (!text) return null;
  let value;
  try {
    value = JSON.parse(text);
  } catch (error) {
    throw new SettingError(field, `this is not valid JSON. ${error.message}`);
  }
  if (!fits(value)) throw new SettingError(field, advice);
  return value;
}

const isObject = (value) => value !== null && typeof value === "object" && !Array.isArray(value);
const isToolList = (value) => Array.isArray(value) && value.every((tool) => (tool?.function ?? tool)?.name);
