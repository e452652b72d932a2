grpcurl -plaintext 127.0.0.1:50051 describe tokenport.v1.InferenceService
grpcurl -plaintext 127.0.0.1:50051 grpc.health.v1.Health/Check
grpcurl -plaintext -d '{"prompt": "The capital of France is", "max_tokens": 4}' \
    127.0.0.1:50051 tokenport.v1.InferenceService/Generate
grpcurl -plaintext -d '{"chat": {"messages": [{"role": "ROLE_USER", "content": [{"text": "Hi"}]}]}, "max_tokens": 8}' \
    127.0.0.1:50051 tokenport.v1.InferenceService/GenerateStream
