package tokenport

import (
	"context"
	"fmt"
	"io"
	"iter"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "tokenport.example/tokenport/tokenportv1"
)

const pause = 100 * time.Millisecond

// GenerateStream sends the request when the loop begins, and yields the answer's events: accepted, the echo if it
// was asked for, the deltas, and usage. An error ends the loop. Leaving it early stops the server's work.
//
// If the replica is lost, another with the same weights goes on, with nothing repeated or missing.
func (c *Client) GenerateStream(
	ctx context.Context, request *pb.GenerateRequest,
) iter.Seq2[*pb.GenerateStreamResponse, error] {
	return func(yield func(*pb.GenerateStreamResponse, error) bool) {
		ctx, cancel := context.WithCancel(withTour(ctx, conversationKey(request)))
		defer cancel()
		g := generation{client: c, request: proto.CloneOf(request)}
		event, err := g.start(ctx)
		for ; err == nil; event, err = g.next(ctx) {
			if last := event.GetUsage() != nil; !yield(event, nil) || last {
				return
			}
		}
		yield(nil, err)
	}
}

// Generate returns a whole answer. It reads a stream, so that a lost replica does not take the work so far with it.
func (c *Client) Generate(ctx context.Context, request *pb.GenerateRequest) (*pb.GenerateResponse, error) {
	var answer whole
	for event, err := range c.GenerateStream(ctx, request) {
		if err != nil {
			return nil, err
		}
		answer.add(event)
	}
	return answer.finish(), nil
}

// A generation reads one answer's events from however many replicas it takes.
type generation struct {
	client  *Client
	request *pb.GenerateRequest // once accepted, the one that goes on from the last event read
	stream  grpc.ServerStreamingClient[pb.GenerateStreamResponse]
	resumes int
}

func (g *generation) start(ctx context.Context) (event *pb.GenerateStreamResponse, err error) {
	err = g.client.offer(ctx, func(ctx context.Context) (err error) {
		event, err = g.open(ctx)
		return err
	})
	if err != nil {
		return nil, err
	}
	request, accepted := g.request, proto.CloneOf(event.GetAccepted()) // the caller may change the event
	request.Model, request.RequestId, request.Seed = accepted.Model, accepted.RequestId, &accepted.Seed
	if request.Resume == nil {
		request.Resume = &pb.Resume{Fingerprint: accepted.Fingerprint, PromptTokenIds: accepted.PromptTokenIds}
		for range max(request.GetN(), 1) {
			request.Resume.Choices = append(request.Resume.Choices, &pb.ResumedChoice{})
		}
	}
	return event, nil
}

// open returns the accepted event.
func (g *generation) open(ctx context.Context) (event *pb.GenerateStreamResponse, err error) {
	if g.stream, err = g.client.stub.GenerateStream(ctx, g.request); err != nil {
		return nil, err
	}
	if event, err = g.receive(); err == nil && event.GetAccepted() == nil {
		return nil, status.Error(codes.Internal, "The stream did not begin with an accepted event.")
	}
	return event, err
}

func (g *generation) receive() (*pb.GenerateStreamResponse, error) {
	event, err := g.stream.Recv()
	if err == io.EOF {
		return nil, status.Error(codes.Unavailable, "The stream ended before its answer did.")
	}
	return event, err
}

func (g *generation) next(ctx context.Context) (*pb.GenerateStreamResponse, error) {
	for {
		if ended := g.client.ended(ctx); ended != nil { // gRPC would first hand over what it has buffered
			return nil, ended
		}
		event, err := g.receive()
		if err == nil {
			return event, g.note(event)
		}
		if failure := g.resume(ctx, err); failure != nil {
			return nil, failure
		}
	}
}

func (g *generation) note(event *pb.GenerateStreamResponse) error {
	resume := g.request.Resume
	switch event := event.GetEvent().(type) {
	case *pb.GenerateStreamResponse_Echo:
		resume.Echoed = true
	case *pb.GenerateStreamResponse_Delta:
		delta := event.Delta
		if delta.Index < 0 || int(delta.Index) >= len(resume.Choices) {
			return fromRPC(status.Errorf(codes.Internal, "The server sent choice %d, which was not asked for.", delta.Index))
		}
		choice := resume.Choices[delta.Index]
		choice.TokenIds = append(choice.TokenIds, delta.TokenIds...)
		choice.Finished = delta.FinishReason != pb.FinishReason_FINISH_REASON_UNSPECIFIED
	case *pb.GenerateStreamResponse_Usage:
		_, _ = g.stream.Recv() // wait for the status, or the server sees a cancel
	}
	return nil
}

// resume replaces a broken stream, or says why the call ends.
func (g *generation) resume(ctx context.Context, err error) *Error {
	c := g.client
	failure, final := c.explain(ctx, err)
	if final || failure.Code != codes.Unavailable || g.request.Resume.Fingerprint == "" {
		return failure
	}
	if g.resumes >= c.mostResumes {
		return unavailable(fmt.Sprintf("The model server was lost, and the call has had its %d resumes.", g.resumes))
	}
	g.resumes++
	for giveUp := time.Now().Add(c.patience); time.Now().Before(giveUp); {
		if _, err = g.open(ctx); err == nil {
			return nil
		}
		// The request was valid once, so any refusal is about this replica: its weights, limits or queue.
		if failure, final = c.explain(ctx, err); final {
			return failure
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
		}
	}
	return unavailable(
		"The model server was lost, and no other took the call over in time. The last said: " + failure.Message)
}
