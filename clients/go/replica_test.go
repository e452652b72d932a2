package tokenport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	pb "tokenport.example/tokenport/tokenportv1"
)

// These tests script the faults that a real server cannot be made to show on cue. The shared scenarios use real ones.

type stream = grpc.ServerStreamingServer[pb.GenerateStreamResponse]
type script func(*pb.GenerateRequest, stream) error

type replica struct {
	pb.UnimplementedInferenceServiceServer
	script  script
	address string
	health  *health.Server
	calls   atomic.Int32
}

func (r *replica) GenerateStream(request *pb.GenerateRequest, to stream) error {
	r.calls.Add(1)
	return r.script(request, to)
}

func serve(t *testing.T, script script, options ...grpc.ServerOption) *replica {
	return serveAt(t, listen(t, "127.0.0.1:0"), script, options...)
}

func listen(t *testing.T, address string) net.Listener {
	listener, err := net.Listen("tcp", address)
	must(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener
}

func serveAt(t *testing.T, listener net.Listener, script script, options ...grpc.ServerOption) *replica {
	r := &replica{script: script, address: listener.Addr().String(), health: health.NewServer()}
	anyPings := keepalive.EnforcementPolicy{MinTime: time.Millisecond, PermitWithoutStream: true}
	server := grpc.NewServer(append(options, grpc.KeepaliveEnforcementPolicy(anyPings))...)
	pb.RegisterInferenceServiceServer(server, r)
	grpc_health_v1.RegisterHealthServer(server, r.health)
	go server.Serve(listener)
	t.Cleanup(server.Stop)
	return r
}

func connect(t *testing.T, replicas ...*replica) *Client {
	var addresses []string
	for _, r := range replicas {
		addresses = append(addresses, r.address)
	}
	return dial(t, strings.Join(addresses, ", "))
}

func dial(t *testing.T, address string, options ...Option) *Client {
	client, err := NewClient(address, options...)
	must(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

const length = 5

// answer counts to length in each choice, from where the request's resume has got to.
// It ends with `ending` after `events` events past the accepted one.
func answer(events int, ending error) script {
	return func(request *pb.GenerateRequest, to stream) error {
		resume := request.GetResume()
		if resume != nil && fmt.Sprint(request.Model, request.RequestId, request.GetSeed(), resume.Fingerprint,
			resume.PromptTokenIds) != fmt.Sprint("m", "r", 7, "f", []int32{9}) {
			panic(fmt.Sprint("not the request that was accepted: ", request))
		}
		accept(to, "f")
		var rest []*pb.GenerateStreamResponse
		if request.Echo && !resume.GetEchoed() {
			rest = append(rest, &pb.GenerateStreamResponse{Event: &pb.GenerateStreamResponse_Echo{Echo: &pb.Echo{Text: "<"}}})
		}
		for token := range int32(length) {
			for index := range cmp.Or(request.GetN(), 1) {
				if resume != nil {
					made := resume.Choices[index]
					if made.Finished != (len(made.TokenIds) == length) {
						panic(fmt.Sprint("wrongly marked: ", made))
					}
					if int(token) < len(made.TokenIds) {
						continue
					}
				}
				piece := &pb.Choice{Index: index, Text: fmt.Sprint(token), TokenIds: []int32{token}}
				if token == length-1 {
					piece.FinishReason = pb.FinishReason_FINISH_REASON_LENGTH
				}
				rest = append(rest, delta(piece))
			}
		}
		for sent, event := range append(rest, usage()) {
			if sent == events {
				return ending
			}
			to.Send(event)
		}
		return nil
	}
}

func inFull() script { return answer(-1, nil) }

func accept(to stream, fingerprint string) {
	accepted := &pb.Accepted{Model: "m", RequestId: "r", Seed: 7, Fingerprint: fingerprint, PromptTokenIds: []int32{9}}
	to.Send(&pb.GenerateStreamResponse{Event: &pb.GenerateStreamResponse_Accepted{Accepted: accepted}})
}

func delta(piece *pb.Choice) *pb.GenerateStreamResponse {
	return &pb.GenerateStreamResponse{Event: &pb.GenerateStreamResponse_Delta{Delta: piece}}
}

func usage() *pb.GenerateStreamResponse {
	return &pb.GenerateStreamResponse{Event: &pb.GenerateStreamResponse_Usage{Usage: &pb.Usage{PromptTokens: 1}}}
}

func refuse(code codes.Code, reason string) script {
	refusal, _ := status.New(code, "No: "+reason).WithDetails(&errdetails.ErrorInfo{Reason: reason})
	return func(*pb.GenerateRequest, stream) error { return refusal.Err() }
}

func onResume(first, resumed script) script {
	return func(request *pb.GenerateRequest, to stream) error {
		if request.Resume == nil {
			return first(request, to)
		}
		return resumed(request, to)
	}
}

func gone() error { return status.Error(codes.Unavailable, "Gone.") }

// limited keeps a test that goes wrong from hanging.
func limited(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t *testing.T, holds func() bool) {
	t.Helper()
	for ctx := limited(t); !holds(); time.Sleep(10 * time.Millisecond) {
		must(t, ctx.Err())
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func answers(t *testing.T, client *Client) {
	t.Helper()
	response, err := client.Generate(limited(t), Prompt("a"))
	must(t, err)
	equal(t, response.Choices[0].Text, "01234")
}

func failed(t *testing.T, err error, code codes.Code, reason, words string) {
	t.Helper()
	var e *Error
	if !errors.As(err, &e) || status.Code(err) != code || e.Reason != reason || !strings.Contains(e.Message, words) {
		t.Fatalf("got %v (%v), want %v, %s and %q", err, status.Code(err), code, reason, words)
	}
}
