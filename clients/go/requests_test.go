package tokenport

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	pb "tokenport.example/tokenport/tokenportv1"
)

// No field is free text, so even a model that answers at random comes to an end.
type forecast struct {
	Rain bool `json:"rain" jsonschema:"Whether it rains."`
	Wind struct {
		Force uint8 `json:"force"`
	} `json:"wind"`
}

func TestImagesGoBeforeATurnsText(t *testing.T) {
	plain := ToolResult("c1", "Taken.")
	shown := WithImages(plain, []byte("one"), []byte("two"))
	parts := shown.GetContent()
	if len(parts) != 3 || string(parts[1].GetImage().GetData()) != "two" || parts[2].GetText() != "Taken." {
		t.Errorf("got %v", shown)
	}
	if shown.GetToolCallId() != "c1" || len(plain.GetContent()) != 1 {
		t.Errorf("made %v of %v", shown, plain)
	}
}

func TestARealServerHoldsAnswersAndToolCallsToAGoType(t *testing.T) {
	address := os.Getenv("TEST_SERVER")
	if address == "" {
		t.Skip("TEST_SERVER names no server.")
	}
	client := dial(t, address)
	schema, err := SchemaFor[forecast]()
	must(t, err)

	request := Chat(System("Be brief."), User("What is the weather?"))
	request.Seed = new(int64(1))
	chat := request.GetChat()
	chat.Tools = []*pb.Tool{{Name: "note", Parameters: schema, Strict: true}}
	chat.ToolChoice, chat.ToolName = pb.ToolChoice_TOOL_CHOICE_NAMED, "note"
	response, err := client.Generate(limited(t), request)
	must(t, err)
	call := response.Choices[0].ToolCalls[0]
	isForecast(t, call.Arguments)

	chat.Messages = append(chat.Messages, Reply(response.Choices[0]), ToolResult(call.Id, "Noted."))
	chat.ToolChoice, chat.ToolName = pb.ToolChoice_TOOL_CHOICE_NONE, ""
	request.OutputFormat = JSON(schema)
	response, err = client.Generate(limited(t), request)
	must(t, err)
	isForecast(t, response.Choices[0].Text)
}

func isForecast(t *testing.T, text string) {
	t.Helper()
	must(t, json.Unmarshal([]byte(text), new(forecast)))
	if !strings.Contains(text, `"rain"`) || !strings.Contains(text, `"force"`) {
		t.Fatalf("%q lacks a field", text)
	}
}

func TestATypeWithoutASchemaIsRefused(t *testing.T) {
	if schema, err := SchemaFor[chan int](); err == nil {
		t.Fatal(schema)
	}
}
