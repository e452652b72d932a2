"""The one place where a request's model is looked up."""

from tokenport_server.errors import Reason, RequestError
from tokenport_server.text.model import ServedModel


class Catalog:
    def __init__(self, name: str) -> None:
        self._name = name
        self._model: ServedModel | None = None
        self._absence = "The model is still loading."

    def offer(self, model: ServedModel) -> None:
        self._model = model

    def withdraw(self, why: str) -> None:
        self._model, self._absence = None, why

    def find(self, name: str) -> ServedModel:
        """An empty name means the default model."""
        if name and name != self._name:
            message = f"There is no model {name[:100]!r} here. The served models are: {self._name}."
            raise RequestError(message, "model", Reason.MODEL_NOT_FOUND)
        if self._model is None:
            raise RequestError(self._absence, reason=Reason.UNAVAILABLE)
        return self._model

    def models(self) -> list[ServedModel]:
        """The default model first."""
        return [self.find("")]
