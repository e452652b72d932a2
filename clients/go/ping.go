package tokenport

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/credentials"
)

// A frozen replica keeps its connections open, and only an unanswered ping gives it away. grpc-go pings at most every
// ten seconds, so these connections send pings of their own. It ignores the answer to a ping that it did not send.
const (
	tick                   = 500 * time.Millisecond // counted, not timed, so that a pause of this process blames nobody
	pingAtTick, leftAtTick = 2, 8
	prefaceSize, headSize  = 24, 9 // of HTTP/2: what a client sends first, and the head of each frame
	pingFrame              = "\x00\x00\x08\x06\x00\x00\x00\x00\x00" + "frozen??"
)

// pinging wraps each connection after its handshake, so above TLS.
type pinging struct {
	credentials.TransportCredentials
}

func (p pinging) Clone() credentials.TransportCredentials {
	return pinging{p.TransportCredentials.Clone()}
}

func (p pinging) ClientHandshake(
	ctx context.Context, authority string, raw net.Conn,
) (net.Conn, credentials.AuthInfo, error) {
	conn, info, err := p.TransportCredentials.ClientHandshake(ctx, authority, raw)
	if err != nil {
		return nil, nil, err
	}
	pinged := &pingedConn{Conn: conn, frames: frames{rest: prefaceSize}}
	go pinged.watch(raw)
	return pinged, info, nil
}

type pingedConn struct {
	net.Conn
	quietTicks atomic.Int32
	closed     atomic.Bool
	writing    sync.Mutex
	frames     frames
}

func (c *pingedConn) Read(buffer []byte) (int, error) {
	defer c.quietTicks.Store(0)
	return c.Conn.Read(buffer)
}

func (c *pingedConn) Write(data []byte) (int, error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	c.frames.pass(data)
	return c.Conn.Write(data)
}

func (c *pingedConn) Close() error {
	c.closed.Store(true)
	return c.Conn.Close()
}

// watch closes the raw connection, since closing TLS would first try to write to the frozen peer.
func (c *pingedConn) watch(raw net.Conn) {
	for ; !c.closed.Load(); time.Sleep(tick) {
		if quiet := c.quietTicks.Add(1); quiet >= leftAtTick {
			raw.Close()
			return
		} else if quiet >= pingAtTick {
			go c.ping() // a write to a frozen peer may block
		}
	}
}

func (c *pingedConn) ping() {
	c.writing.Lock()
	defer c.writing.Unlock()
	if c.frames.between() {
		_, _ = c.Conn.Write([]byte(pingFrame))
	}
}

// frames follows the outgoing bytes, to know where a frame of ours may go.
type frames struct {
	rest     int    // bytes left of the preface, or of a frame's payload
	head     []byte // of the next frame, so far
	complete bool   // the last frame lets any other follow
}

func (f *frames) between() bool { return f.complete && f.rest == 0 && len(f.head) == 0 }

func (f *frames) pass(data []byte) {
	const headers, continuation, endHeaders = 1, 9, 4
	for len(data) > 0 {
		if f.rest > 0 {
			skipped := min(f.rest, len(data))
			f.rest, data = f.rest-skipped, data[skipped:]
			continue
		}
		if f.head, data = append(f.head, data[0]), data[1:]; len(f.head) == headSize {
			kind, flags := f.head[3], f.head[4]
			f.complete = kind != headers && kind != continuation || flags&endHeaders != 0
			f.rest, f.head = int(f.head[0])<<16|int(f.head[1])<<8|int(f.head[2]), f.head[:0]
		}
	}
}
