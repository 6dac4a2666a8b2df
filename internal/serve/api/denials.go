package api

import (
	"context"
	"log/slog"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/plinthdb/plinth/internal/host/logging"
)

// denialLog has a rate for each kind of line, so that one client's stale token cannot hide another's guesses.
type denialLog struct{ logins, calls, alarms, overload *logging.Throttle }

func newDenialLog(log *slog.Logger) denialLog {
	return denialLog{logins: logging.NewThrottle(log), calls: logging.NewThrottle(log), alarms: logging.NewThrottle(log), overload: logging.NewThrottle(log)}
}

// denials are matched by their texts, since the Lock and Election services pass them on under another code.
var denials = []string{rpctypes.ErrPermissionDenied.Error(), rpctypes.ErrUserEmpty.Error(), rpctypes.ErrInvalidAuthToken.Error()}

// overloads are the refusals that no other line shows. A full backlog, disk or index has a line of its own.
var overloads = []string{rpctypes.ErrTooManyRequests.Error(), status.Convert(errNoRoomForStream).Message(), status.Convert(errAnswerTooLarge).Message()}

// logIfDenied leaves a recipe's own calls to the call that made them, which has the client's address.
func (s *Server) logIfDenied(ctx context.Context, method string, err error) {
	reason := status.Convert(err).Message()
	// An alarm outlasts restarts, so without this line a log may have no sign of it.
	if reason == rpctypes.ErrCorrupt.Error() || reason == rpctypes.ErrNoSpace.Error() && !s.config.OutOfRoom() {
		s.denied.alarms.Warn("refused a call under an alarm", "method", method, "error", reason)
	}
	if slices.Contains(overloads, reason) {
		s.denied.overload.Warn("refused a call under overload", "method", method, "remote-addr", s.remoteAddress(ctx), "error", reason)
	}
	if !slices.Contains(denials, reason) || s.recipeListener.Accepted(ctx) {
		return
	}
	known, _ := ctx.Value(callerKey{}).(knownCaller)
	s.denied.calls.Warn("denied a call", "method", method, "user-name", known.who.User, "remote-addr", s.remoteAddress(ctx), "error", reason)
}

// logFailedLogin names only a user who exists, since any other name may be a password in the wrong field.
func (s *Server) logFailedLogin(ctx context.Context, user string, err error) {
	if !s.replica.Auth.Policy().HasUser(user) {
		user = ""
	}
	s.denied.logins.Warn("failed login", "user-name", user, "remote-addr", s.remoteAddress(ctx), "error", status.Convert(err).Message())
}

// remoteAddress believes only the last forwarded address, which the gateway itself has added.
func (s *Server) remoteAddress(ctx context.Context) string {
	if forwarded := metadata.ValueFromIncomingContext(ctx, "x-forwarded-for"); len(forwarded) > 0 && s.gatewayListener.Accepted(ctx) {
		list := forwarded[len(forwarded)-1]
		return list[strings.LastIndexAny(list, ", ")+1:]
	}
	if p, ok := peer.FromContext(ctx); ok {
		return p.Addr.String()
	}
	return ""
}
