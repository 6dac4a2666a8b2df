package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/plinthdb/plinth/internal/host/memory"
	"github.com/plinthdb/plinth/internal/offline"
)

// exitSalvageLost is not 2, with which a Go program that crashes exits.
const exitSalvageLost = 3

// errSalvageLost ends a salvage that has written its snapshot, and has said what that lacks.
var errSalvageLost = errors.New("the snapshot lacks something")

func salvageCommand() *cobra.Command {
	command := &cobra.Command{
		Use: "salvage DIR FILE", Short: "Save all that is sound in a damaged member's directory as a snapshot", Args: cobra.ExactArgs(2),
		Long: `Save all that is sound in a damaged member's directory as a snapshot. Use it when there is no other copy.
DIR is the data directory, or a directory in which its files were set aside. Nothing in it is changed.
Keys that are lost or doubtful are listed on standard output, and left out of the snapshot.
The exit status is 0 if nothing is lost, 3 if the snapshot lacks something, and 1 if none was written.`,
		Example: `  plinth salvage /var/lib/etcd salvaged.db > lost-keys.txt`,
	}
	paths := addLogFlags(command)
	var o offline.SalvageOptions
	command.Flags().BoolVar(&o.KeepDoubtful, "keep-doubtful", false, "keep the last known value of a key that a lost write may have changed or deleted")
	command.Flags().BoolVar(&o.DropAuth, "drop-auth", false, "leave out all users and roles, and turn authentication off")
	command.RunE = func(command *cobra.Command, args []string) error {
		if args[1] == standardStream {
			return errors.New("standard output is for the list of lost keys: name a file for the snapshot")
		}
		paths.Data = args[0]
		go memory.Detect().Govern(command.Context())
		progress, done := showProgress("Salvaging")
		list := bufio.NewWriter(command.OutOrStdout())
		o.Progress, o.Listed = progress, func(fate offline.Fate, key []byte) error {
			done()
			_, err := fmt.Fprintf(list, "%s %q\n", fate, key)
			return err
		}
		s, err := offline.Salvage(command.Context(), *paths, args[1], o)
		done()
		err = cmp.Or(err, list.Flush())
		for _, damage := range s.Damage {
			command.PrintErrln("Damaged:", damage)
		}
		for _, loss := range s.Losses {
			command.PrintErrln(loss)
		}
		if err != nil {
			return err
		}
		return reportSalvage(command, args[1], s, o.KeepDoubtful)
	}
	return command
}

func reportSalvage(command *cobra.Command, file string, s offline.Salvaged, keptDoubtful bool) error {
	command.PrintErrf("Saved %s: %s.\n", file, describe(s.Summary))
	switch {
	case s.Whole():
		command.PrintErrln("Nothing is lost.")
		return nil
	case s.Doubtful == 0:
		command.PrintErrf("Keys lost: %d.\n", s.Lost)
	case keptDoubtful:
		command.PrintErrf("Keys lost: %d. Doubtful, and kept with a value that may be out of date: %d.\n", s.Lost, s.Doubtful)
	default:
		command.PrintErrf("Keys lost: %d. Doubtful, and left out: %d. With --keep-doubtful those keep their last known values.\n", s.Lost, s.Doubtful)
	}
	return errSalvageLost
}
