/** TLS in which each connection checks the host that it was found under. */

import { isIP, type Socket } from "node:net";
import { checkServerIdentity, type PeerCertificate } from "node:tls";

import * as grpc from "@grpc/grpc-js";

import type { TlsOptions } from "./types.js";

/** Without `hostsOf`, the certificate must be for the one name that gRPC gives its target. */
export function credentials(tls: TlsOptions | undefined, hostsOf?: HostsOf): grpc.ChannelCredentials {
  if (!tls) return grpc.credentials.createInsecure();
  const pem = (name: keyof TlsOptions) => {
    if (tls[name] === undefined) return undefined;
    const bytes = Buffer.from(tls[name]);
    // Node would take a path for an empty list of authorities, and then fail each handshake.
    if (!bytes.includes("-----BEGIN ")) throw new TypeError(`tls.${name} must be the contents of a PEM file.`);
    return bytes;
  };
  const [ca, key, cert] = [pem("ca"), pem("key"), pem("cert")];
  const secure: Secure = (options) => grpc.credentials.createSsl(ca, key, cert, options);
  const plain = secure({}); // a key that cannot be used throws now, and not at a connection
  return hostsOf ? new PerConnection(secure, hostsOf) : plain;
}

type Secure = (options: grpc.VerifyOptions) => grpc.ChannelCredentials;
type HostsOf = (socket: Socket) => string[];

/** gRPC's own credentials know one name for all the replicas. */
class PerConnection extends grpc.ChannelCredentials {
  readonly #secure: Secure;
  readonly #hostsOf: HostsOf;

  constructor(secure: Secure, hostsOf: HostsOf) {
    super();
    this.#secure = secure;
    this.#hostsOf = hostsOf;
  }

  _isSecure(): boolean {
    return true;
  }

  _equals(other: grpc.ChannelCredentials): boolean {
    return other === this;
  }

  _createSecureConnector(
    target: grpc.experimental.GrpcUri,
    options: grpc.ChannelOptions,
  ): grpc.experimental.SecureConnector {
    return {
      connect: async (socket) => {
        const hosts = this.#hostsOf(socket); // several, where they share an address
        if (!hosts.length) throw new Error(`None of the hosts has the address ${socket.remoteAddress}.`);
        const check = (_: string, certificate: PeerCertificate) => {
          const faults = hosts.map((host) => checkServerIdentity(host, certificate));
          return faults.every(Boolean) ? faults[0] : undefined;
        };
        // gRPC would name an IP address in the handshake, which Node warns of, and from version 25 refuses.
        const named = { "grpc.ssl_target_name_override": hosts.find((host) => !isIP(host)) ?? "unnamed.invalid" };
        const own = this.#secure({ checkServerIdentity: check });
        return own._createSecureConnector(target, { ...options, ...named }).connect(socket);
      },
      waitForReady: async () => {},
      getCallCredentials: () => grpc.credentials.createEmpty(),
      destroy() {},
    };
  }
}
