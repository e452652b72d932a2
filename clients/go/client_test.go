package tokenport

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"

	pb "tokenport.example/tokenport/tokenportv1"
)

func TestRefusesBadSettings(t *testing.T) {
	for _, address := range []string{"", "localhost", ":1", "http://127.0.0.1:8000", "127.0.0.1:1,", "127.0.0.1:99999"} {
		if _, err := NewClient(address); err == nil || !strings.Contains(err.Error(), "HOST:PORT") {
			t.Errorf("%q gave %v", address, err)
		}
	}
	if _, err := NewClient("127.0.0.1:1", WithAPIKey("secret\n")); err == nil || strings.Contains(err.Error(), "secret") {
		t.Errorf("a key with a line break gave %v", err)
	}
}

func TestTakesATargetOfGRPC(t *testing.T) {
	path := filepath.Join(t.TempDir(), "s")
	listener, err := net.Listen("unix", path)
	must(t, err)
	serveAt(t, listener, inFull())
	answers(t, dial(t, "unix://"+path))
}

func TestACertificateMustBeForTheServerNameOrElseTheHost(t *testing.T) {
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	template := &x509.Certificate{DNSNames: []string{"replicas.test"}, NotAfter: time.Now().Add(time.Hour)}
	signed, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	must(t, err)
	certificate, err := x509.ParseCertificate(signed)
	must(t, err)
	trusted := x509.NewCertPool()
	trusted.AddCert(certificate)
	identity := &tls.Certificate{Certificate: [][]byte{signed}, PrivateKey: private}
	r := serve(t, inFull(), grpc.Creds(credentials.NewServerTLSFromCert(identity)))

	answers(t, dial(t, r.address, WithTLS(&tls.Config{RootCAs: trusted, ServerName: "replicas.test"})))
	_, err = dial(t, r.address, WithTLS(&tls.Config{RootCAs: trusted})).Generate(limited(t), Prompt("a"))
	failed(t, err, codes.Unavailable, "UNAVAILABLE", "certificate for 127.0.0.1")
}

func TestAConversationKeepsItsReplicaUntilThatIsMuchBusier(t *testing.T) {
	var held atomic.Bool
	script := func(request *pb.GenerateRequest, to stream) error {
		if held.Load() {
			<-to.Context().Done()
		}
		return inFull()(request, to)
	}
	one, other := serve(t, script), serve(t, script)
	client := connect(t, one, other)
	for range 40 {
		answers(t, client)
	}
	equal(t, max(one.calls.Swap(0), other.calls.Swap(0)), 40)

	held.Store(true)
	for range 40 {
		go client.Generate(t.Context(), Prompt("a"))
	}
	eventually(t, func() bool { return one.calls.Load()+other.calls.Load() == 40 })
	equal(t, max(one.calls.Load(), other.calls.Load()), 31)
}

func TestEachCallFindsTheReplicaThatTakesIt(t *testing.T) {
	full, other := refuse(codes.ResourceExhausted, "OVERLOADED"), refuse(codes.NotFound, "MODEL_NOT_FOUND")
	burst(t, connect(t, serve(t, full), serve(t, other), serve(t, inFull())), 60)

	replicas := []*replica{serve(t, full), serve(t, other)}
	_, err := connect(t, replicas...).Generate(limited(t), Prompt("a"))
	failed(t, err, codes.ResourceExhausted, "OVERLOADED", "")
	equal(t, replicas[0].calls.Load()+replicas[1].calls.Load(), 2)
}

func TestAnInvalidRequestIsOfferedOnce(t *testing.T) {
	invalid := refuse(codes.InvalidArgument, "INVALID_VALUE")
	one, other := serve(t, invalid), serve(t, invalid)
	_, err := connect(t, one, other).Generate(limited(t), Prompt("a"))
	failed(t, err, codes.InvalidArgument, "INVALID_VALUE", "")
	equal(t, one.calls.Load()+other.calls.Load(), 1)
}

func TestPassesOverReplicasThatDoNotServeOrSpeak(t *testing.T) {
	draining, silent := serve(t, inFull()), &replica{address: listen(t, "127.0.0.1:0").Addr().String()}
	draining.health.Shutdown()
	burst(t, connect(t, draining, silent, serve(t, inFull())), 6)
	equal(t, draining.calls.Load(), 0)
}

func TestFollowsAName(t *testing.T) {
	r := serve(t, inFull())
	_, port, _ := net.SplitHostPort(r.address)
	var found atomic.Value
	var lookUps atomic.Int32
	found.Store("")
	client := dial(t, "replicas.test:"+port, func(s *settings) {
		s.lookUp = func(context.Context, string) ([]string, error) {
			lookUps.Add(1)
			if ip := found.Load().(string); ip != "" {
				return []string{ip}, nil
			}
			return nil, errors.New("no such host")
		}
	})
	_, err := client.Generate(limited(t), Prompt("a"))
	failed(t, err, codes.Unavailable, "UNAVAILABLE", "no such host")

	found.Store("127.0.0.1")
	eventually(t, func() bool { _, err := client.Generate(t.Context(), Prompt("a")); return err == nil })

	found.Store("")
	before := lookUps.Load()
	eventually(t, func() bool { return lookUps.Load() > before+1 })
	answers(t, client)
}

func TestLeavesTheReplicaThatAProxyOfConnectionsPicked(t *testing.T) {
	draining := serve(t, onResume(answer(2, gone()), refuse(codes.Unavailable, "UNAVAILABLE")))
	draining.health.Shutdown()
	good, proxy := serve(t, inFull()), listen(t, "127.0.0.1:0")
	go func() {
		for to := draining; ; to = good {
			front, err := proxy.Accept()
			if err != nil {
				return
			}
			if back, err := net.Dial("tcp", to.address); err == nil {
				go func() { io.Copy(front, back); front.Close() }()
				go func() { io.Copy(back, front); back.Close() }()
			}
		}
	}()
	answers(t, dial(t, proxy.Addr().String(), WithMesh()))
	equal(t, [2]int32{draining.calls.Load(), good.calls.Load()}, [2]int32{1, 1})
}

func burst(t *testing.T, client *Client, count int) {
	var calls sync.WaitGroup
	for range count {
		calls.Go(func() {
			if _, err := client.Generate(limited(t), Prompt("a")); err != nil {
				t.Error(err)
			}
		})
	}
	calls.Wait()
}
