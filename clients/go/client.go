// Package tokenport is a client for tokenport model servers.
//
// Requests and responses are the messages of package [tokenport.example/tokenport/tokenportv1]. A call's context
// limits all of it, with its retries and resumes, and cancelling it stops the server's work. A failed call
// returns an [*Error].
package tokenport

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	pb "tokenport.example/tokenport/tokenportv1"
)

const mostOffers = 3

// A Client calls the replicas of a model server. Goroutines may share it.
type Client struct {
	settings
	finder *finder
	conn   *grpc.ClientConn
	stub   pb.InferenceServiceClient
	closed atomic.Bool
}

// NewClient returns a client that connects at its first call.
//
// The address is HOST:PORT, or several joined by commas. A DNS name stands for all the replicas behind it.
// A target in gRPC's own syntax, such as unix:///run/tokenport.sock, goes to gRPC as it is.
func NewClient(address string, options ...Option) (*Client, error) {
	c := &Client{settings: defaults()}
	for _, option := range options {
		option(&c.settings)
	}
	dial, err := c.dialOptions()
	if err != nil {
		return nil, err
	}
	names, err := splitNames(address)
	if err != nil {
		return nil, err
	}
	if names != nil {
		c.finder = &finder{names: names, mesh: c.mesh, lookUp: c.lookUp}
		address, dial = c.finder.Scheme()+":///"+names[0], append(dial, grpc.WithResolvers(c.finder))
	}
	if c.conn, err = grpc.NewClient(address, dial...); err != nil {
		return nil, fmt.Errorf("tokenport: %w", err)
	}
	c.stub = pb.NewInferenceServiceClient(c.conn)
	return c, nil
}

// Close disconnects. Open calls, and later ones, fail as unavailable.
func (c *Client) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	return c.conn.Close()
}

// Embed returns a vector for each text.
func (c *Client) Embed(ctx context.Context, request *pb.EmbedRequest) (*pb.EmbedResponse, error) {
	return unary(ctx, c, c.stub.Embed, request)
}

// Rerank orders documents by their relevance to a query, best first.
func (c *Client) Rerank(ctx context.Context, request *pb.RerankRequest) (*pb.RerankResponse, error) {
	return unary(ctx, c, c.stub.Rerank, request)
}

// Tokenize turns text or a chat into token ids.
func (c *Client) Tokenize(ctx context.Context, request *pb.TokenizeRequest) (*pb.TokenizeResponse, error) {
	return unary(ctx, c, c.stub.Tokenize, request)
}

// Detokenize turns token ids into text.
func (c *Client) Detokenize(ctx context.Context, request *pb.DetokenizeRequest) (*pb.DetokenizeResponse, error) {
	return unary(ctx, c, c.stub.Detokenize, request)
}

// ListModels describes the models of one replica, the default model first.
func (c *Client) ListModels(ctx context.Context) (*pb.ListModelsResponse, error) {
	return unary(ctx, c, c.stub.ListModels, &pb.ListModelsRequest{})
}

func unary[Request, Response any](
	ctx context.Context,
	c *Client,
	method func(context.Context, *Request, ...grpc.CallOption) (*Response, error),
	request *Request,
) (response *Response, err error) {
	err = c.offer(withTour(ctx, nil), func(ctx context.Context) (err error) {
		response, err = method(ctx, request)
		return err
	})
	return response, err
}

// offer hands a call to one replica after another, until one takes it. An invalid request is offered only once.
func (c *Client) offer(ctx context.Context, call func(context.Context) error) error {
	var overloaded, lost, notFound *Error
	for range mostOffers {
		err := call(ctx)
		if err == nil {
			return nil
		}
		failure, final := c.explain(ctx, err)
		switch {
		case final:
			return failure
		case failure.Reason == "OVERLOADED":
			overloaded = failure
		case failure.Code == codes.Unavailable:
			lost = failure
		case failure.Code == codes.NotFound:
			notFound = failure
		default:
			return failure
		}
		if tourOf(ctx).complete && !c.mesh { // a proxy may pick another replica next time
			break
		}
	}
	return cmp.Or(overloaded, lost, notFound)
}

// explain types the error of one attempt. It is final if the caller has ended the call, so that no replica can help.
func (c *Client) explain(ctx context.Context, err error) (failure *Error, final bool) {
	if ended := c.ended(ctx); ended != nil {
		return ended, true
	}
	failure = fromRPC(err)
	if failure.Code == codes.Unavailable && c.finder != nil {
		c.finder.redial()
	}
	return failure, false
}

func (c *Client) ended(ctx context.Context) *Error {
	if err := ctx.Err(); err != nil {
		return fromContext(err)
	}
	if c.closed.Load() {
		return unavailable("The connection has been closed.")
	}
	return nil
}
