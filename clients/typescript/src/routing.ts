/** Which replica gets a conversation. The gateway and every client come to the same answer: see clients/README.md. */

import { createHash } from "node:crypto";

import { Role, type GenerateRequest } from "./tokenport/v1/inference_pb.js";

const BUSY_FACTOR = 1.25;
const BUSY_MARGIN = 6;
const PREFIX_CHARACTERS = 1024;
const PREFIX_TOKENS = 256;
const IMAGE_BYTES = 4096;

/** A digest of what every turn of a conversation repeats: all of it up to the user's first message. */
export function conversationKey({ input }: GenerateRequest): Buffer {
  const digest = createHash("sha256");
  if (input.case === "prompt") {
    // A character is a code point, which may take two of a string's units.
    digest.update([...input.value.slice(0, 2 * PREFIX_CHARACTERS)].slice(0, PREFIX_CHARACTERS).join(""));
  } else if (input.case === "tokenIds") {
    for (const id of input.value.ids.slice(0, PREFIX_TOKENS)) digest.update(`${id},`);
  } else if (input.case === "chat") {
    for (const { role, content } of input.value.messages) {
      for (const { part } of content) {
        const held = part.case === "image" ? part.value.source.value : part.value;
        digest.update(held instanceof Uint8Array ? held.subarray(-IMAGE_BYTES) : (held ?? ""));
      }
      if (role === Role.USER) break;
    }
  }
  return digest.digest();
}

/** Rendezvous hashing with bounded load. `loads` has the open calls of each address that may be chosen. */
export function choose(key: Buffer, loads: Map<string, number>): string {
  const total = [...loads.values()].reduce((sum, load) => sum + load);
  const bound = (BUSY_FACTOR * total) / loads.size + BUSY_MARGIN;
  const scored = [...loads]
    .filter(([, load]) => load < bound)
    .map(([address]) => ({ address, score: createHash("sha256").update(key).update(address).digest() }));
  return scored.sort((a, b) => b.score.compare(a.score))[0]!.address;
}
