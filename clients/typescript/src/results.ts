/** What a caller gets back, as read from protobuf. */

import * as pb from "./tokenport/v1/inference_pb.js";
import type { Answer, Choice, Echo, Message, Model, Stream, TokenLogprob, Usage } from "./types.js";

const FINISH_REASONS: Record<number, Choice["finishReason"]> = {
  [pb.FinishReason.STOP]: "stop",
  [pb.FinishReason.LENGTH]: "length",
  [pb.FinishReason.TOOL_CALLS]: "tool_calls",
};

export function choice(made: pb.Choice): Choice {
  return {
    index: made.index,
    text: made.text,
    reasoning: made.reasoning,
    toolCalls: made.toolCalls.map(({ $typeName, $unknown, ...call }) => call),
    tokenIds: made.tokenIds,
    logprobs: made.logprobs.map(tokenLogprob),
    finishReason: FINISH_REASONS[made.finishReason],
    stopString: made.stopString || undefined,
  };
}

export function echo(prompt: pb.Echo): Echo {
  return { text: prompt.text, logprobs: prompt.logprobs.map(tokenLogprob) };
}

export function usage({ promptTokens, completionTokens, cachedTokens, reasoningTokens }: pb.Usage): Usage {
  return { promptTokens, completionTokens, cachedTokens, reasoningTokens };
}

export function model(listed: pb.Model): Model {
  const { name, contextLength, device, dtype, quantization, parent, takesImages } = listed;
  const state = (listed.state ? pb.ModelState[listed.state]?.toLowerCase() : undefined) as Model["state"];
  const kind = (listed.kind ? pb.ModelKind[listed.kind]?.toLowerCase() : undefined) as Model["kind"];
  return { name, state, kind, contextLength, device, dtype, quantization, parent, takesImages };
}

/** A whole answer is the fold of its stream, so that a lost replica does not take the work so far with it. */
export async function whole(stream: Stream): Promise<Answer> {
  const choices: Choice[] = [];
  for await (const piece of stream) {
    const empty = () => ({ ...piece, text: "", reasoning: "", toolCalls: [], tokenIds: [], logprobs: [] });
    append((choices[piece.index] ??= empty()), piece);
  }
  const { text, reasoning, toolCalls } = choices[0]!;
  const calls = toolCalls.map(({ index, ...call }) => call);
  const message: Message = { role: "assistant", content: text, reasoning, toolCalls: calls };
  const { requestId, model, seed, echo, usage } = stream;
  return { requestId, model, seed, text, toolCalls, message, choices, echo, usage: usage! };
}

function append(joined: Choice, piece: Choice): void {
  joined.text += piece.text;
  joined.reasoning += piece.reasoning;
  for (const id of piece.tokenIds) joined.tokenIds.push(id);
  for (const entry of piece.logprobs) joined.logprobs.push(entry);
  joined.finishReason = piece.finishReason;
  joined.stopString = piece.stopString;
  for (const part of piece.toolCalls) {
    const call = joined.toolCalls[part.index];
    if (call) call.arguments += part.arguments;
    else joined.toolCalls[part.index] = part;
  }
}

function tokenLogprob({ tokenId, token, logprob, alternatives }: pb.TokenLogprob): TokenLogprob {
  // A copy, since a view would keep the whole message's buffer alive.
  return { tokenId, token: new Uint8Array(token), logprob, alternatives: alternatives.map(tokenLogprob) };
}
