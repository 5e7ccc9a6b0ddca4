package scope

import (
	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// logName is a stand-in module that gives all the plugin's modules the same logger name,
// "certmount".
type logName struct{}

func (logName) CaddyModule() caddy.ModuleInfo { return caddy.ModuleInfo{ID: "certmount"} }

// ActiveLogger returns the running config's logger. Use it for messages that belong to no config,
// or to a config that has stopped.
func ActiveLogger() *zap.Logger {
	if ctx := caddy.ActiveContext(); ctx.Context != nil {
		return ctx.Logger(logName{})
	}
	return caddy.Log().Named("certmount")
}

// Reporter returns the function that logs the changes of a module's mounts, and
// queues their events.
func (c *Config) Reporter(origin caddy.Context) func(status.Change) {
	return func(change status.Change) {
		logger := c.Logger
		if c.Running.Err() != nil {
			logger = ActiveLogger()
		}
		logChange(logger, change)
		if eventNames[change.Kind] != "" {
			emit(queuedEvent{c, origin, change})
		}
	}
}

func reportLostEvents(err error) {
	ActiveLogger().Warn("file events are lost or unavailable; polling will find changes", zap.Error(err))
}

func logChange(logger *zap.Logger, change status.Change) {
	if change.Kind == status.Following {
		logger.Info("following a glob", zap.String("path", change.Status.Path), zap.Int("directories", change.Directories))
		return
	}
	level, message := headline(change)
	entry := logger.Check(level, message)
	if entry == nil {
		return
	}
	s := change.Status
	fields := []zap.Field{zap.String("path", s.Path), zap.String("role", string(s.Role))}
	if s.File != "" {
		fields = append(fields, zap.String("file", s.File))
	}
	if change.Warning != "" {
		entry.Write(append(fields, zap.String("warning", change.Warning))...)
		return
	}
	fields = append(fields, zap.String("state", string(s.State)))
	if change.Kind == status.Rejected {
		fields = append(fields, zap.String("reason", string(s.Reason)), zap.String("error", s.Error))
	}
	switch served := s.Served; {
	case served == nil:
	case s.Role == status.RoleTrust:
		fields = append(fields, zap.Int("cas", len(served.CAs)), zap.Int("crls", len(served.CRLs)))
		if change.Kind == status.Rotated {
			fields = append(fields, zap.Strings("added", change.Added), zap.Strings("removed", change.Removed))
		}
	default:
		fields = append(fields, zap.String("serial", served.Serial), zap.Strings("names", served.Names),
			zap.String("issuer", served.Issuer), zap.Time("not_after", served.NotAfter))
	}
	entry.Write(fields...)
}

func headline(change status.Change) (zapcore.Level, string) {
	state := change.Status.State
	switch change.Kind {
	case status.Loaded:
		return zap.InfoLevel, "loaded"
	case status.Rotated:
		return zap.InfoLevel, "rotated"
	case status.Recovered:
		return zap.InfoLevel, "recovered"
	case status.Removed:
		return zap.InfoLevel, "removed"
	case status.Warned:
		return zap.WarnLevel, "needs attention"
	case status.Expired:
		return zap.ErrorLevel, "the served certificate or CA bundle has expired"
	}
	if change.Gone {
		return zap.InfoLevel, "the tenant is gone, and will be removed"
	}
	switch state {
	case status.Pending:
		return zap.WarnLevel, "rejected until its start date"
	case status.Bootstrap:
		return zap.WarnLevel, "serving a self-signed certificate until a real one arrives"
	case status.Current:
		return zap.ErrorLevel, "rejected, but served for lack of a better pair"
	case status.Failed:
		return zap.ErrorLevel, "rejected; there is nothing to serve"
	default:
		return zap.ErrorLevel, "rejected; keeping the last good content"
	}
}

func init() {
	panics.SetLogger(func(err error, stack []byte) {
		ActiveLogger().Error("recovered from a panic", zap.String("error", fault.BriefError(err)), zap.ByteString("stack", stack))
	})
}
