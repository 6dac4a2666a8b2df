package server

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/plinthdb/plinth/internal/host/certs"
	"github.com/plinthdb/plinth/internal/host/listen"
)

// certificates shows the operator when the member's certificates end: as metrics, in /readyz and in plinth top.
type certificates struct{ *Server }

// A securedSide is the client or the peer side, with the names that its files have in metrics.
type securedSide struct {
	*certs.Source
	names map[certs.Use]string
}

// sides leaves out a side with no TLS port, since its files can expire without harm.
func (c certificates) sides() (sides []securedSide) {
	urls := c.config.Listen
	if slices.ContainsFunc(slices.Concat(urls.Client, urls.ClientHTTP, urls.Metrics), listen.IsTLS) {
		sides = append(sides, securedSide{c.ports.clientTLS, map[certs.Use]string{certs.Serving: "server", certs.Dialling: "client", certs.Authority: "ca"}})
	}
	if slices.ContainsFunc(urls.Peer, listen.IsTLS) {
		sides = append(sides, securedSide{c.ports.peerTLS, map[certs.Use]string{certs.Serving: "peer", certs.Dialling: "peer-client", certs.Authority: "peer-ca"}})
	}
	return sides
}

// check returns the check for /readyz, or nil for a member without TLS.
func (c certificates) check() func() error {
	sides := c.sides()
	if len(sides) == 0 {
		return nil
	}
	return func() (err error) {
		for _, side := range sides {
			err = errors.Join(err, side.CheckDates(time.Now()))
		}
		return err
	}
}

// warnings is for plinth top.
func (c certificates) warnings() (warnings []string) {
	for _, side := range c.sides() {
		for _, v := range side.Validities() {
			if v.Due(time.Now()) {
				warnings = append(warnings, fmt.Sprintf("renew the certificate %s, which is valid until %s", v.File, v.NotAfter.Format(time.RFC3339)))
			}
		}
	}
	slices.Sort(warnings)
	return slices.Compact(warnings) // both sides may use one file
}

var (
	certificateLabels = []string{"certificate", "file", "self_renewing"}
	certificateExpiry = prometheus.NewDesc("plinth_certificate_expiry_timestamp_seconds",
		"When a certificate in use expires. The certificate is server, client, ca, peer, peer-client or peer-ca.", certificateLabels, nil)
	certificateStart = prometheus.NewDesc("plinth_certificate_start_timestamp_seconds", "When a certificate in use became valid.", certificateLabels, nil)
)

func (certificates) Describe(descs chan<- *prometheus.Desc) {
	descs <- certificateExpiry
	descs <- certificateStart
}

func (c certificates) Collect(metrics chan<- prometheus.Metric) {
	for _, side := range c.sides() {
		for _, v := range side.Validities() {
			labels := []string{side.names[v.Use], strings.ToValidUTF8(v.File, "?"), strconv.FormatBool(v.SelfRenewing)}
			metrics <- prometheus.MustNewConstMetric(certificateExpiry, prometheus.GaugeValue, float64(v.NotAfter.Unix()), labels...)
			metrics <- prometheus.MustNewConstMetric(certificateStart, prometheus.GaugeValue, float64(v.NotBefore.Unix()), labels...)
		}
	}
}
