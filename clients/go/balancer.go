package tokenport

import (
	"context"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/balancer/endpointsharding"
	"google.golang.org/grpc/balancer/roundrobin"
	"google.golang.org/grpc/connectivity"
)

// The balancer is gRPC's round robin, with three changes. A conversation goes to the replica that holds its prefix.
// The first calls wait to hear of every replica, or a burst would all go to the first that connects. And a call that
// is offered again goes to a replica that it has not tried.
const (
	balancerName = "tokenport"
	longestWait  = time.Second
)

func init() { balancer.Register(builder{}) }

type builder struct{}

func (builder) Name() string { return balancerName }

func (builder) Build(conn balancer.ClientConn, options balancer.BuildOptions) balancer.Balancer {
	r := &rota{ClientConn: conn, loads: map[string]int{}}
	r.turn.Store(rand.Uint32()) // or short-lived clients would all start at one replica
	time.AfterFunc(longestWait, r.stopWaiting)
	return balancer.Get(roundrobin.Name).Build(r, options)
}

// A rota stands between round robin and the channel.
type rota struct {
	balancer.ClientConn
	turn atomic.Uint32

	picking sync.Mutex
	loads   map[string]int // open calls, by address

	mutex   sync.Mutex
	settled bool
	held    *balancer.State
}

func (r *rota) UpdateState(state balancer.State) {
	var ready []endpointsharding.ChildState
	heardOfAll := true
	for _, replica := range endpointsharding.ChildStatesFromPicker(state.Picker) {
		switch replica.State.ConnectivityState {
		case connectivity.Ready:
			ready = append(ready, replica)
		case connectivity.Idle, connectivity.Connecting:
			heardOfAll = false
		}
	}
	if len(ready) > 0 {
		// They come in a new order at each lookup.
		slices.SortFunc(ready, func(a, b endpointsharding.ChildState) int { return strings.Compare(at(a), at(b)) })
		state.Picker = picker{ready, r}
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.settled || heardOfAll {
		r.settled = true
		r.ClientConn.UpdateState(state)
	} else {
		r.held = &state
	}
}

func (r *rota) stopWaiting() {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if !r.settled && r.held != nil {
		r.ClientConn.UpdateState(*r.held)
	}
	r.settled = true
}

type picker struct {
	ready []endpointsharding.ChildState
	rota  *rota
}

func (p picker) Pick(info balancer.PickInfo) (balancer.PickResult, error) {
	tour, untried := tourOf(info.Ctx), p.ready
	if len(tour.tried) > 0 {
		untried = slices.DeleteFunc(slices.Clone(p.ready), func(replica endpointsharding.ChildState) bool {
			return slices.Contains(tour.tried, at(replica))
		})
	}
	if len(untried) == 0 { // begin again, but not with the one that has just failed
		tour.tried = tour.tried[len(tour.tried)-min(len(p.ready)-1, 1):]
		return p.Pick(info)
	}
	replica := p.rota.take(untried, tour.key)
	tour.tried, tour.complete = append(tour.tried, at(replica)), len(untried) == 1
	result, err := replica.State.Picker.Pick(info)
	if err != nil {
		p.rota.release(at(replica))
		return result, err
	}
	done := result.Done
	result.Done = func(info balancer.DoneInfo) {
		p.rota.release(at(replica))
		if done != nil {
			done(info)
		}
	}
	return result, nil
}

// take chooses a replica, by the key or else in turn, and counts a call at it.
func (r *rota) take(replicas []endpointsharding.ChildState, key []byte) (chosen endpointsharding.ChildState) {
	r.picking.Lock()
	defer r.picking.Unlock()
	if key == nil {
		chosen = replicas[r.turn.Add(1)%uint32(len(replicas))]
	} else {
		addresses, loads := make([]string, len(replicas)), make([]int, len(replicas))
		for position, replica := range replicas {
			addresses[position], loads[position] = at(replica), r.loads[at(replica)]
		}
		chosen = replicas[choose(key, addresses, loads)]
	}
	r.loads[at(chosen)]++
	return chosen
}

func (r *rota) release(address string) {
	r.picking.Lock()
	defer r.picking.Unlock()
	if r.loads[address]--; r.loads[address] == 0 {
		delete(r.loads, address)
	}
}

func at(replica endpointsharding.ChildState) string { return replica.Endpoint.Addresses[0].Addr }

// A tour is where one call has been. It travels in the call's context, and only that call's goroutine touches it.
type tour struct {
	key      []byte // of its conversation, if it has one
	tried    []string
	complete bool // no ready replica is left
}

type tourKey struct{}

func withTour(ctx context.Context, key []byte) context.Context {
	return context.WithValue(ctx, tourKey{}, &tour{key: key})
}

func tourOf(ctx context.Context) *tour {
	if found, ok := ctx.Value(tourKey{}).(*tour); ok {
		return found
	}
	return &tour{} // an interceptor has made a call of its own
}
