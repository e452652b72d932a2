/** Keeps a connection to each replica, and picks one for each attempt at a call. */

import { connectivityState, experimental, type ChannelOptions } from "@grpc/grpc-js";

import { choose } from "./routing.js";

const { CONNECTING, IDLE, READY, TRANSIENT_FAILURE } = connectivityState;
const LONGEST_WAIT_MS = 1000;

export const BALANCER = "tokenport";
/** A channel's option: the tours of its open calls, by id. */
export const TOURS = `${experimental.SUBCHANNEL_ARGS_EXCLUDE_KEY_PREFIX}.tours`;
/** A picker sees only an attempt's metadata, so a tour's id travels there. It is not sent. */
export const TOUR_ID = "tokenport-tour";

/** Where one call has been, the latest last. A call without a key takes the next replica in turn. */
export interface Tour {
  key: Buffer | undefined;
  tried: string[];
}

class Config implements experimental.TypedLoadBalancingConfig {
  static createFromJson = () => new Config();
  getLoadBalancerName = () => BALANCER;
  toJsonObject = () => ({ [BALANCER]: {} });
}

class Balancer implements experimental.LoadBalancer {
  readonly #helper: experimental.ChannelControlHelper;
  readonly #replicas = new Map<string, experimental.LeafLoadBalancer>();
  #tours = new Map<string, Tour>();
  #turn = Math.floor(Math.random() * 2 ** 20); // or short-lived clients would all start at one replica
  #lastError = "";
  // The first calls wait to hear of every replica, or they would all go to the first that connects.
  #settled = false;
  #settling: NodeJS.Timeout | undefined;

  constructor(helper: experimental.ChannelControlHelper) {
    this.#helper = helper;
  }

  updateAddressList(
    found: experimental.StatusOr<experimental.Endpoint[]>,
    _: unknown,
    options: ChannelOptions,
    note: string,
  ): boolean {
    this.#tours = options[TOURS];
    if (found.ok) this.#follow(found.value, options, note);
    else this.#lastError = found.error.details;
    this.#report();
    return true;
  }

  destroy(): void {
    clearTimeout(this.#settling);
    for (const replica of this.#replicas.values()) replica.destroy();
    this.#replicas.clear();
  }

  exitIdle(): void {} // its connections are never left idle
  resetBackoff(): void {}
  getTypeName = () => BALANCER;

  #follow(endpoints: experimental.Endpoint[], options: ChannelOptions, note: string): void {
    const wanted = new Map(endpoints.map((each) => [experimental.subchannelAddressToString(each.addresses[0]!), each]));
    const helper = experimental.createChildChannelControlHelper(this.#helper, {
      updateState: (state, _, error) => {
        this.#lastError = error ?? this.#lastError;
        if (state !== READY) this.#helper.requestReresolution();
        this.#report();
      },
    });
    const leaving = [...this.#replicas].filter(([address]) => !wanted.has(address));
    const joining = [...wanted]
      .filter(([address]) => !this.#replicas.has(address))
      .map(([address, each]) => [address, new experimental.LeafLoadBalancer(each, helper, options, note)] as const);
    for (const [address, replica] of leaving) {
      this.#replicas.delete(address);
      replica.destroy();
    }
    for (const [address, replica] of joining) this.#replicas.set(address, replica);
    for (const [, replica] of joining) replica.startConnecting();
    this.#settling ??= setTimeout(() => {
      this.#settled = true;
      this.#report();
    }, LONGEST_WAIT_MS).unref();
  }

  #report(): void {
    const all = [...this.#replicas];
    const having = (state: connectivityState) => all.filter(([, each]) => each.getConnectivityState() === state);
    const ready = new Map(having(READY).map(([address, replica]) => [address, replica.getPicker()]));
    const connecting = having(CONNECTING).length + having(IDLE).length > 0;
    this.#settled ||= all.length > 0 && !connecting;
    if (ready.size && this.#settled) {
      this.#helper.updateState(READY, { pick: (attempt) => this.#pick(ready, attempt) }, null);
    } else if (connecting) {
      this.#helper.updateState(CONNECTING, new experimental.QueuePicker(this), null);
    } else {
      const details = `No model server is connected. ${this.#lastError}`;
      this.#helper.updateState(TRANSIENT_FAILURE, new experimental.UnavailablePicker({ details }), details);
    }
    for (const [, replica] of having(IDLE)) replica.exitIdle();
  }

  #pick(ready: Map<string, experimental.Picker>, attempt: experimental.PickArgs): experimental.PickResult {
    const tour = this.#tours.get(String(attempt.metadata.get(TOUR_ID)[0])) ?? { key: undefined, tried: [] };
    attempt.metadata.remove(TOUR_ID);
    const addresses = [...ready.keys()];
    // After all of them it begins again, but not with the one that has just failed.
    if (addresses.every((each) => tour.tried.includes(each))) tour.tried = ready.size > 1 ? tour.tried.slice(-1) : [];
    const untried = addresses.filter((each) => !tour.tried.includes(each));
    const address = tour.key ? choose(tour.key, this.#loads(untried)) : untried[this.#turn++ % untried.length]!;
    tour.tried.push(address);
    return ready.get(address)!.pick(attempt);
  }

  #loads(addresses: string[]): Map<string, number> {
    const loads = new Map(addresses.map((address) => [address, 0]));
    for (const { tried } of this.#tours.values()) {
      const address = tried.at(-1) ?? "";
      if (loads.has(address)) loads.set(address, loads.get(address)! + 1);
    }
    return loads;
  }
}

experimental.registerLoadBalancerType(BALANCER, Balancer, Config);
