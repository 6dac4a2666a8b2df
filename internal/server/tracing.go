package server

import (
	"go.opentelemetry.io/otel/trace"

	"github.com/plinthdb/plinth/internal/host/tracing"
)

// openTracer returns nil if tracing is off.
func (s *Server) openTracer() (trace.Tracer, error) {
	settings := s.config.Tracing
	if !settings.Enabled {
		return nil, nil
	}
	exporter, err := tracing.Open(settings, s.log)
	if err != nil {
		return nil, err
	}
	s.atClose(exporter.Close)
	s.log.Info("exporting traces", "address", settings.Address, "service-name", settings.ServiceName, "sampling-rate", settings.PerMillion)
	return exporter.Tracer(), nil
}
