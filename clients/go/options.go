package tokenport

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"net"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	_ "google.golang.org/grpc/health" // lets gRPC watch each replica's health
	"google.golang.org/grpc/keepalive"
)

// An Option sets up a [Client].
type Option func(*settings)

// WithAPIKey sends a key with every call. An empty key is not sent.
func WithAPIKey(key string) Option {
	return func(s *settings) { s.key = key }
}

// WithTLS encrypts the calls. A nil config trusts the system's authorities. A replica's certificate must be for the
// config's ServerName, or else for the host in the address.
func WithTLS(config *tls.Config) Option {
	return func(s *settings) {
		s.transport = credentials.NewTLS(config)
		if config != nil && config.ServerName != "" { // gRPC would let the address's own name override this one
			s.extra = append(s.extra, grpc.WithAuthority(config.ServerName))
		}
	}
}

// WithMesh says that the address is a proxy or a service mesh, which picks the replica.
func WithMesh() Option {
	return func(s *settings) { s.mesh = true }
}

// WithoutResume makes an answer fail when its replica is lost, instead of going on at another.
func WithoutResume() Option {
	return func(s *settings) { s.mostResumes = 0 }
}

// WithDialOptions adds to gRPC's options, or overrides them: for tracing, say.
func WithDialOptions(options ...grpc.DialOption) Option {
	return func(s *settings) { s.extra = append(s.extra, options...) }
}

type settings struct {
	key         string
	transport   credentials.TransportCredentials
	mesh        bool
	mostResumes int           // for one call, so that a request that kills its replica cannot kill them all
	patience    time.Duration // how long a call that has lost its replica waits for another
	lookUp      lookUp
	extra       []grpc.DialOption
}

func defaults() settings {
	return settings{
		transport:   insecure.NewCredentials(),
		mostResumes: 3,
		patience:    30 * time.Second,
		lookUp:      net.DefaultResolver.LookupHost,
	}
}

func (s *settings) dialOptions() ([]grpc.DialOption, error) {
	if strings.ContainsFunc(s.key, func(r rune) bool { return r < '!' || r > '~' }) {
		return nil, errors.New("tokenport: a key travels in a header, so it must be printable ASCII without spaces")
	}
	health := `, "healthCheckConfig": {"serviceName": ""}`
	var transport credentials.TransportCredentials = pinging{s.transport}
	if s.mesh { // the one replica that a proxy lets us watch says nothing of the others, and it answers pings itself
		health, transport = "", s.transport
	}
	options := []grpc.DialOption{
		grpc.WithTransportCredentials(transport),
		grpc.WithDefaultServiceConfig(fmt.Sprintf(`{"loadBalancingConfig": [{%q: {}}]%s}`, balancerName, health)),
		// A long prompt's logprobs pass the default of 4 MiB.
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		// For the connections that send no pings of their own, such as a proxy's. gRPC allows no shorter time.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 4 * time.Second}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: pause, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 5 * pause},
			MinConnectTimeout: 4 * time.Second,
		}),
		grpc.WithNoProxy(), // a machine's web proxy cannot reach its local servers
	}
	if s.key != "" {
		options = append(options, grpc.WithPerRPCCredentials(bearer(s.key)))
	}
	return append(options, s.extra...), nil
}

type bearer string

func (key bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + string(key)}, nil
}

// A mesh's sidecar encrypts what the client sends in the clear.
func (bearer) RequireTransportSecurity() bool { return false }
