package logging

import (
	"context"
	"log/slog"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// newEncoder returns one of zap's encoders, which define etcd's two formats.
func newEncoder(console bool) zapcore.Encoder {
	format := zapcore.EncoderConfig{
		LevelKey:       "level",
		TimeKey:        "ts",
		CallerKey:      "caller",
		MessageKey:     "msg",
		EncodeLevel:    zapcore.LowercaseLevelEncoder,
		EncodeTime:     zapcore.TimeEncoderOfLayout("2006-01-02T15:04:05.000000Z0700"),
		EncodeDuration: zapcore.StringDurationEncoder,
		EncodeCaller:   zapcore.ShortCallerEncoder,
	}
	if console {
		return zapcore.NewConsoleEncoder(format)
	}
	return zapcore.NewJSONEncoder(format)
}

// handler is a slog.Handler that encodes a record once and queues it for every
// output. It is immutable once in use.
type handler struct {
	level   slog.Level
	encoder zapcore.Encoder
	fields  []zap.Field // from WithAttrs and WithGroup
	queues  []*queue
}

func (h *handler) Enabled(_ context.Context, level slog.Level) bool { return level >= h.level }

func (h *handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return h.with(appendFields(nil, attrs...)...)
}

func (h *handler) WithGroup(name string) slog.Handler { return h.with(zap.Namespace(name)) }

func (h *handler) with(fields ...zap.Field) slog.Handler {
	child := *h
	child.fields = slices.Concat(h.fields, fields)
	return &child
}

func (h *handler) Handle(_ context.Context, r slog.Record) error {
	l := h.encode(r)
	for _, q := range h.queues {
		q.push(l)
	}
	return nil
}

func (h *handler) lossReport(lost int) line {
	pc, _, _, _ := runtime.Caller(0)
	r := slog.NewRecord(time.Now(), slog.LevelWarn, "dropped log lines because the output was blocked or failing", pc)
	r.AddAttrs(slog.Int("dropped", lost))
	return h.encode(r)
}

func (h *handler) encode(r slog.Record) line {
	entry := zapcore.Entry{Level: zapLevel(r.Level), Time: r.Time, Message: oneLine(r.Message)}
	if source := r.Source(); source != nil {
		entry.Caller = zapcore.EntryCaller{Defined: true, File: source.File, Line: source.Line}
	}
	fields := slices.Clip(h.fields)
	for attr := range r.Attrs {
		fields = appendFields(fields, attr)
	}
	// These encoders cannot fail: they report a bad field inside the line.
	buf, _ := h.encoder.EncodeEntry(entry, fields)
	defer buf.Free()
	return line{level: r.Level, text: buf.String()}
}

// oneLine escapes control characters. The console encoder writes a message as
// it is, so a newline in one could forge a second line.
func oneLine(message string) string {
	if !strings.ContainsFunc(message, unicode.IsControl) {
		return message
	}
	quoted := strconv.Quote(message)
	return quoted[1 : len(quoted)-1]
}

func appendFields(fields []zap.Field, attrs ...slog.Attr) []zap.Field {
	for _, attr := range attrs {
		switch value := attr.Value.Resolve().Any().(type) {
		case []slog.Attr:
			if attr.Key == "" {
				fields = appendFields(fields, value...)
			} else if len(value) > 0 {
				fields = append(fields, zap.Dict(attr.Key, appendFields(nil, value...)...))
			}
		case error:
			fields = append(fields, zap.String(attr.Key, value.Error())) // without zap's stack dump
		default:
			if attr.Key != "" || value != nil {
				fields = append(fields, zap.Any(attr.Key, value))
			}
		}
	}
	return fields
}

func zapLevel(level slog.Level) zapcore.Level {
	switch {
	case level >= LevelFatal:
		return zapcore.FatalLevel
	case level >= LevelPanic:
		return zapcore.PanicLevel
	case level >= slog.LevelError:
		return zapcore.ErrorLevel
	case level >= slog.LevelWarn:
		return zapcore.WarnLevel
	case level >= slog.LevelInfo:
		return zapcore.InfoLevel
	}
	return zapcore.DebugLevel
}
