package main

import (
	"errors"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/plinthdb/plinth/internal/tool/top"
)

func topCommand() *cobra.Command {
	command := &cobra.Command{
		Use: "top", Short: "Show what fills the store and who keeps it busy", Args: cobra.NoArgs,
		Example: `  plinth top --cluster
  plinth top --sort bytes | head -20
  plinth top --prefix /registry/pods/
  plinth top --format json --interval 10s | jq '.prefixes[0]'`,
	}
	var options top.Options
	flags, connection := command.Flags(), addConnectionFlags(command)
	flags.BoolVar(&options.Cluster, "cluster", false, "ask every member of the cluster, and not only --endpoints")
	flags.StringVar(&options.Format, "format", "text", "text or json")
	flags.StringVar(&options.Sort, "sort", "", "requests, reads, writes, keys, bytes, history, watchers or sent (default: bytes while the store is full, or else requests)")
	flags.StringVar(&options.Scope.Prefix, "prefix", "", "count only the keys that begin with this, and the clients that use them")
	flags.IntVar(&options.Scope.Depth, "depth", 1, "group keys by this many directories below --prefix")
	flags.IntVar(&options.Clients, "clients", 5, "how many of the busiest clients to show; JSON has them all")
	flags.DurationVar(&options.Interval, "interval", 2*time.Second, "the time over which rates are measured")
	flags.DurationVar(&options.Timeout, "command-timeout", 5*time.Second, "how long to wait for a member's answer")
	command.RunE = func(command *cobra.Command, _ []string) error {
		config, err := connection.config(command.Context())
		if err != nil {
			return err
		}
		options.TLS = config.TLS
		client, err := connection.dial(command.Context())
		if err != nil {
			return errors.Join(top.Repairing(command.Context(), config.Endpoints, options), err)
		}
		defer func() { _ = client.Close() }() // nothing was written
		return top.Run(command.Context(), client, options, os.Stdin, command.OutOrStdout())
	}
	return command
}
