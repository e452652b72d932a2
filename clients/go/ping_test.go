package tokenport

import (
	"strings"
	"testing"
)

func TestAPingGoesOnlyBetweenFrames(t *testing.T) {
	frame := func(kind, flags byte, size int) string {
		return string([]byte{byte(size >> 16), byte(size >> 8), byte(size), kind, flags, 0, 0, 0, 1}) +
			strings.Repeat("\x01", size)
	}
	// Each piece is what may not be parted: the preface and settings, headers and their continuation, and data.
	pieces := []string{
		strings.Repeat("P", prefaceSize) + frame(4, 0, 0), frame(1, 0, 5) + frame(9, 4, 3), frame(0, 0, 70000), frame(0, 1, 0),
	}
	for _, size := range []int{1, 7, 1 << 20} {
		f := frames{rest: prefaceSize}
		for _, piece := range pieces {
			for len(piece) > 0 {
				written := min(size, len(piece))
				f.pass([]byte(piece[:written]))
				piece = piece[written:]
				equal(t, f.between(), piece == "")
			}
		}
	}
}
