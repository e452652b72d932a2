// The "Copy as" dialog.

import { BASE_URL, hasKey } from "./api.js";
import { byId } from "./dom.js";
import { SNIPPETS } from "./snippets.js";

export async function showCode(request) {
  const { port, tls } = await grpcPort();
  const dialog = byId("code-dialog");
  const address = byId("grpc-address");
  address.value ||= `${location.hostname}:${port}`;
  dialog.oninput = () => {
    const language = dialog.querySelector("form").elements.language.value;
    const server = { baseUrl: BASE_URL, grpcAddress: address.value.trim(), grpcTls: tls, needsKey: hasKey() };
    byId("grpc-row").hidden = language !== "grpcurl";
    byId("code").value = SNIPPETS[language](request, server);
    byId("copied").textContent = "";
  };
  dialog.oninput();
  byId("copy").onclick = copy;
  dialog.showModal();
}

/** With the server out of reach, the code is still shown, for the default port. */
function grpcPort() {
  return fetch("playground/grpc.json")
    .then((response) => response.json())
    .catch(() => ({ port: 50051, tls: false }));
}

function copy() {
  byId("code").select();
  // navigator.clipboard is absent over plain HTTP, except on localhost.
  byId("copied").textContent = document.execCommand("copy") ? "Copied." : "Copy the selected text.";
}
