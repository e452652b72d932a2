package tokenport

import (
	"bytes"
	"crypto/sha256"
	"fmt"

	pb "tokenport.example/tokenport/tokenportv1"
)

// Which replica gets a conversation. The gateway and every client come to the same answer: see clients/README.md.
const (
	busyFactor, busyMargin                     = 1.25, 6
	prefixCharacters, prefixTokens, imageBytes = 1024, 256, 4096
)

// conversationKey is a digest of what every turn of a conversation repeats: all of it up to the user's first message.
func conversationKey(request *pb.GenerateRequest) []byte {
	digest, prompt, characters := sha256.New(), request.GetPrompt(), 0
	for offset := range prompt {
		if characters++; characters > prefixCharacters {
			prompt = prompt[:offset]
			break
		}
	}
	digest.Write([]byte(prompt))
	ids := request.GetTokenIds().GetIds()
	for _, id := range ids[:min(len(ids), prefixTokens)] {
		fmt.Fprintf(digest, "%d,", id)
	}
	for _, message := range request.GetChat().GetMessages() {
		for _, part := range message.GetContent() {
			data := part.GetImage().GetData()
			digest.Write([]byte(part.GetText() + part.GetImage().GetUrl()))
			digest.Write(data[max(len(data)-imageBytes, 0):])
		}
		if message.GetRole() == pb.Role_ROLE_USER {
			break
		}
	}
	return digest.Sum(nil)
}

// choose is rendezvous hashing with bounded load. It returns a position in addresses, whose open calls are in loads.
func choose(key []byte, addresses []string, loads []int) (chosen int) {
	total := 0
	for _, load := range loads {
		total += load
	}
	bound := busyFactor*float64(total)/float64(len(loads)) + busyMargin
	var best []byte
	for position, address := range addresses {
		score := sha256.Sum256(append(bytes.Clone(key), address...))
		if float64(loads[position]) < bound && bytes.Compare(score[:], best) > 0 {
			chosen, best = position, score[:]
		}
	}
	return chosen
}
