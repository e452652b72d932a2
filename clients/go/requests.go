package tokenport

import (
	"encoding/json"
	"fmt"

	"github.com/google/jsonschema-go/jsonschema"
	"google.golang.org/protobuf/proto"

	pb "tokenport.example/tokenport/tokenportv1"
)

// Prompt returns a request to continue raw text. Set its other fields as needed.
func Prompt(text string) *pb.GenerateRequest {
	return &pb.GenerateRequest{Input: &pb.GenerateRequest_Prompt{Prompt: text}}
}

// Chat returns a request to answer a conversation. Tools and later turns go in its GetChat().
func Chat(messages ...*pb.Message) *pb.GenerateRequest {
	return &pb.GenerateRequest{Input: &pb.GenerateRequest_Chat{Chat: &pb.Chat{Messages: messages}}}
}

// System returns a turn of instructions for the model.
func System(text string) *pb.Message { return turn(pb.Role_ROLE_SYSTEM, text) }

// User returns a turn of the one who asks.
func User(text string) *pb.Message { return turn(pb.Role_ROLE_USER, text) }

// Assistant returns a turn of the model. [Reply] makes one from an answer.
func Assistant(text string) *pb.Message { return turn(pb.Role_ROLE_ASSISTANT, text) }

// Reply returns a whole choice as a turn, with its reasoning and tool calls, to append to the conversation.
func Reply(choice *pb.Choice) *pb.Message {
	message := Assistant(choice.GetText())
	message.Reasoning = choice.GetReasoning()
	for _, call := range choice.GetToolCalls() {
		message.ToolCalls = append(message.ToolCalls, &pb.ToolCall{Id: call.Id, Name: call.Name, Arguments: call.Arguments})
	}
	return message
}

// ToolResult returns the turn that answers a tool call.
func ToolResult(callID, text string) *pb.Message {
	message := turn(pb.Role_ROLE_TOOL, text)
	message.ToolCallId = callID
	return message
}

// WithImages returns a copy of a turn that shows images before its text. Each is a PNG, JPEG, WebP or GIF file.
func WithImages(message *pb.Message, files ...[]byte) *pb.Message {
	parts := make([]*pb.ContentPart, len(files))
	for i, file := range files {
		parts[i] = &pb.ContentPart{Part: &pb.ContentPart_Image{Image: &pb.Image{Source: &pb.Image_Data{Data: file}}}}
	}
	shown := proto.CloneOf(message)
	shown.Content = append(parts, shown.Content...)
	return shown
}

func turn(role pb.Role, text string) *pb.Message {
	return &pb.Message{Role: role, Content: []*pb.ContentPart{{Part: &pb.ContentPart_Text{Text: text}}}}
}

// JSON returns the output format that holds an answer to a JSON Schema.
func JSON(schema string) *pb.OutputFormat {
	return &pb.OutputFormat{Format: &pb.OutputFormat_JsonSchema{JsonSchema: schema}}
}

// SchemaFor returns the JSON Schema of a type, for [JSON] or a tool's parameters. A field is required unless its json
// tag has omitempty or omitzero, and its jsonschema tag describes it.
func SchemaFor[T any]() (string, error) {
	schema, err := jsonschema.For[T](nil)
	if err != nil {
		return "", fmt.Errorf("tokenport: %w", err)
	}
	text, err := json.Marshal(schema)
	return string(text), err
}
