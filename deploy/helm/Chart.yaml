apiVersion: v2
name: tokenport
description: Stateless OpenAI-compatible gateways over replicas of a language-model server.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0" # for gRPC probes
