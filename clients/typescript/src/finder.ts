/** Which replicas an address stands for. */

import dns from "node:dns";
import { isIPv6, SocketAddress, type Socket } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";

import { experimental, Metadata, status, type ChannelOptions } from "@grpc/grpc-js";

const SCHEME = "tokenport";
const LOOK_UP_MS = 1000;
const DIRECTORY = `${experimental.SUBCHANNEL_ARGS_EXCLUDE_KEY_PREFIX}.directory`; // a channel's option, for its Finder
const LOOPBACK_OF_ANY: Record<string, string> = { "0.0.0.0": "127.0.0.1", "::": "::1" };

interface Name {
  host: string;
  port: number;
}

/** The hosts in a client's address, and where each was last found. A lookup that fails changes nothing. */
type Directory = { name: Name; found: Name[] }[];

interface Target {
  target: string;
  options?: ChannelOptions;
  /** Those of the address's hosts that a connection has reached. */
  hostsOf?: (socket: Socket) => string[];
}

/** What to give gRPC. A target in gRPC's own syntax stays as it is. */
export function targetOf(address: string): Target {
  if (address.includes(":///") || address.startsWith("unix:")) return { target: address };
  const names = address.split(",").map((name) => name.trim());
  const directory: Directory = names.map((name) => ({ name: split(name), found: [] }));
  const hostsOf = ({ remoteAddress = "", remotePort }: Socket) =>
    directory
      .filter(({ found }) => found.some(({ host, port }) => port === remotePort && reaches(host, remoteAddress)))
      .map(({ name }) => name.host);
  return { target: `${SCHEME}:${names.join(",")}`, options: { [DIRECTORY]: directory }, hostsOf };
}

/** Whether dialling an IP address, however it is spelled, leads to this peer. */
function reaches(dialled: string, peer: string): boolean {
  const plain = (address: string) => new SocketAddress({ address, family: isIPv6(address) ? "ipv6" : "ipv4" }).address;
  return (LOOPBACK_OF_ANY[dialled] ?? plain(dialled)) === plain(peer);
}

function split(name: string): Name {
  const [, ipv6, host = ipv6, port] = /^(?:\[([^\]]+)\]|([^\s:/]+)):(\d+)$/.exec(name) ?? [];
  if (!host || Number(port) > 65535) {
    throw new TypeError(`The address "${name}" is not HOST:PORT, such as 127.0.0.1:50051.`);
  }
  return { host, port: Number(port) };
}

/** gRPC's own resolver takes one name, and looks it up again only when a connection ends: it would miss a new replica. */
class Finder implements experimental.Resolver {
  readonly #directory: Directory;
  readonly #listener: experimental.ResolverListener;
  #following: AbortController | undefined;

  static getDefaultAuthority(target: experimental.GrpcUri): string {
    return target.path.split(",")[0]!;
  }

  constructor(_: experimental.GrpcUri, listener: experimental.ResolverListener, options: ChannelOptions) {
    this.#directory = options[DIRECTORY];
    this.#listener = listener;
  }

  updateResolution(): void {
    if (!this.#following) void this.#follow((this.#following = new AbortController()).signal);
  }

  /** gRPC also calls this for a channel that has long been idle, and starts again at its next call. */
  destroy(): void {
    this.#following?.abort();
    this.#following = undefined;
  }

  async #follow(stop: AbortSignal): Promise<void> {
    let announced = "";
    for (; !stop.aborted; await sleep(LOOK_UP_MS, undefined, { ref: false })) {
      const lookUps = await Promise.allSettled(
        this.#directory.map(async (entry) => (entry.found = await lookUp(entry.name))),
      );
      if (stop.aborted) return;
      const value = this.#directory.flatMap(({ found }) => found).map((address) => ({ addresses: [address] }));
      if (!value.length) {
        const details = lookUps.map((each) => (each.status === "rejected" ? String(each.reason) : "")).join(" ");
        const error = { code: status.UNAVAILABLE, details, metadata: new Metadata() };
        this.#listener({ ok: false, error }, {}, null, "");
      } else if (JSON.stringify(value) !== announced) {
        announced = JSON.stringify(value);
        this.#listener({ ok: true, value }, {}, null, "");
      }
    }
  }
}

async function lookUp({ host, port }: Name): Promise<Name[]> {
  const found = (await dns.promises.lookup(host, { all: true })).map(({ address }) => address);
  return found.sort().map((address) => ({ host: address, port }));
}

// This interface may change in a minor release of gRPC, so package.json allows only its patches.
experimental.registerResolver(SCHEME, Finder);
