// This program runs the scenarios that all clients share. clients/README.md gives its input and output.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"io"
	"log"
	"net"
	"os"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"tokenport.example/tokenport"
	pb "tokenport.example/tokenport/tokenportv1"
)

type job struct {
	Address string
	Client  struct {
		APIKey string
		TLS    *struct{ CA, Cert, Key string }
		Mesh   bool
		Resume *bool
	}
	Call              string
	Request           json.RawMessage
	TimeoutMs         time.Duration
	CancelAfterDeltas int
	Copies            int
}

func main() {
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("udp", os.Getenv("SCENARIO_DNS"))
	}}
	var client *tokenport.Client
	for jobs := json.NewDecoder(os.Stdin); ; {
		var j job
		err := jobs.Decode(&j)
		if err == io.EOF {
			return
		}
		check(err)
		if client != nil {
			check(client.Close())
		}
		client, err = tokenport.NewClient(j.Address, j.options()...)
		check(err)
		var calls sync.WaitGroup
		for range max(j.Copies, 1) {
			calls.Go(func() { report(j.run(client)) })
		}
		calls.Wait()
		say("done", true)
	}
}

func (j job) options() []tokenport.Option {
	options := []tokenport.Option{tokenport.WithAPIKey(j.Client.APIKey)}
	if files := j.Client.TLS; files != nil {
		ca, err := os.ReadFile(files.CA)
		check(err)
		config := &tls.Config{RootCAs: x509.NewCertPool()}
		if files.Cert != "" {
			identity, err := tls.LoadX509KeyPair(files.Cert, files.Key)
			check(err)
			config.Certificates = []tls.Certificate{identity}
		}
		config.RootCAs.AppendCertsFromPEM(ca)
		options = append(options, tokenport.WithTLS(config))
	}
	if j.Client.Mesh {
		options = append(options, tokenport.WithMesh())
	}
	if resume := j.Client.Resume; resume != nil && !*resume {
		options = append(options, tokenport.WithoutResume())
	}
	return options
}

func (j job) run(client *tokenport.Client) (proto.Message, error) {
	ctx := context.Background()
	if j.TimeoutMs > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, j.TimeoutMs*time.Millisecond)
		defer cancel()
	}
	switch j.Call {
	case "generate":
		return client.Generate(ctx, read(j, &pb.GenerateRequest{}))
	case "stream":
		return j.stream(ctx, client)
	case "embed":
		return client.Embed(ctx, read(j, &pb.EmbedRequest{}))
	case "rerank":
		return client.Rerank(ctx, read(j, &pb.RerankRequest{}))
	case "tokenize":
		return client.Tokenize(ctx, read(j, &pb.TokenizeRequest{}))
	case "detokenize":
		return client.Detokenize(ctx, read(j, &pb.DetokenizeRequest{}))
	case "listModels":
		return client.ListModels(ctx)
	}
	return nil, errors.New("no such call: " + j.Call)
}

func (j job) stream(ctx context.Context, client *tokenport.Client) (proto.Message, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	result, deltas := &pb.GenerateResponse{}, 0
	for event, err := range client.GenerateStream(ctx, read(j, &pb.GenerateRequest{})) {
		if err != nil {
			return nil, err
		}
		proto.Merge(result, &pb.GenerateResponse{
			Accepted: event.GetAccepted(), Echo: event.GetEcho(), Usage: event.GetUsage(),
		})
		if delta := event.GetDelta(); delta != nil {
			say("delta", written(delta))
			if deltas++; deltas == j.CancelAfterDeltas {
				cancel()
			}
		}
	}
	return result, nil
}

func report(result proto.Message, err error) {
	var failure *tokenport.Error
	switch {
	case errors.Is(err, context.Canceled):
		say("cancelled", true)
	case errors.As(err, &failure):
		say("error", map[string]string{
			"kind": kind(failure), "reason": failure.Reason, "field": failure.Field, "message": failure.Message,
		})
	default:
		check(err)
		say("result", written(result))
	}
}

func kind(failure *tokenport.Error) string {
	switch failure.Code {
	case codes.InvalidArgument:
		return "invalidRequest"
	case codes.NotFound:
		return "modelNotFound"
	case codes.Unauthenticated:
		return "unauthenticated"
	case codes.Unavailable:
		return "unavailable"
	case codes.DeadlineExceeded:
		return "deadlineExceeded"
	}
	if failure.Reason == "OVERLOADED" {
		return "overloaded"
	}
	return "other"
}

func read[M proto.Message](j job, request M) M {
	check(protojson.Unmarshal(j.Request, request))
	return request
}

func written(message proto.Message) json.RawMessage {
	text, err := protojson.Marshal(message)
	check(err)
	return text
}

// say makes one write, which a file does not mix with another goroutine's.
func say(key string, value any) {
	check(json.NewEncoder(os.Stdout).Encode(map[string]any{key: value}))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
