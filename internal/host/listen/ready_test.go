package listen

import (
	"bufio"
	"crypto/tls"
	"errors"
	"io"
	"strings"
	"testing"

	"golang.org/x/net/http2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

func TestOnlyHTTPIsServedUntilReady(t *testing.T) {
	serverTLS, clientTLS := mutualTLS(t)
	for _, config := range []*tls.Config{nil, clientTLS} {
		ready, scheme, creds := make(chan struct{}), "http", insecure.NewCredentials()
		if config != nil {
			scheme, creds = "https", credentials.NewTLS(config)
		}
		var conns []*grpc.ClientConn
		var addr string
		for _, mode := range []Mode{GRPCOnly, Both} {
			addr = serve(t, Options{Mode: mode, TLS: serverTLS, GRPCReady: ready}, scheme+"://127.0.0.1:0").Addr().String()
			conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(creds))
			must(t, err)
			t.Cleanup(func() { _ = conn.Close() })
			conn.Connect()
			conns = append(conns, conn)
		}
		for major, want := range map[int]string{1: "HTTP/1.1", 2: "HTTP/2.0"} {
			if got := callHTTP(t, addr, config, major); !strings.HasPrefix(got, want) {
				t.Errorf("%s: got %q, want %s", scheme, got, want)
			}
		}
		for _, conn := range conns {
			if conn.GetState() == connectivity.Ready {
				t.Errorf("%s: a gRPC connection completed early", scheme)
			}
		}
		close(ready)
		for _, conn := range conns {
			if got := invoke(t, conn); !strings.HasPrefix(got, "gRPC") {
				t.Errorf("%s: got %q", scheme, got)
			}
		}
	}
}

func TestAClientThatDoesNotWaitIsNotGreetedEarly(t *testing.T) {
	c := dial(t, serve(t, Options{GRPCReady: make(chan struct{}), HandshakeTimeout: patience / 100}, "http://127.0.0.1:0"))
	// It all goes in one write, since a second would fail if the port had already timed out.
	out := bufio.NewWriter(c)
	_, err := io.WriteString(out, http2.ClientPreface)
	framer := http2.NewFramer(out, c)
	must(t, errors.Join(err, framer.WriteSettings(), framer.WritePing(false, [8]byte{}), out.Flush()))
	if frame, err := framer.ReadFrame(); err == nil || !hungUp(err) {
		t.Fatalf("got %v, %v, want the connection closed", frame, err)
	}
}
