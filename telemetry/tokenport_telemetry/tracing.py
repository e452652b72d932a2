"""OpenTelemetry is imported only where the standard variables ask for traces."""

import logging
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenport_telemetry.spans import Tracer

log = logging.getLogger(__name__)


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def start_tracing(service: str) -> "Tracer | None":
    """A mistake in the settings costs the traces, never the service."""
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or (
        "otlp" if _setting("ENDPOINT") else "none"
    )
    if exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    try:
        from tokenport_telemetry.spans import Tracer

        return Tracer(service, (_setting("PROTOCOL") or "http/protobuf") if exporter == "otlp" else exporter)
    except ImportError:
        log.warning("The OTEL_ variables ask for traces, which need an extra: pip install 'tokenport[tracing]'.")
    except ValueError as error:
        log.warning("There will be no traces. %s", error)
    return None
