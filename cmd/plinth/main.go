// Plinth is a drop-in replacement for etcd. With flags alone it runs a member; its commands are tools for operators.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/plinthdb/plinth/internal/server/config"
	"github.com/plinthdb/plinth/internal/tool/doctor"
)

func main() {
	root := commands()
	args, isCommand := commandLine(root, os.Args[1:])
	if !isCommand {
		os.Exit(serve(os.Args[1:]))
	}
	root.SetArgs(args)
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := root.ExecuteContext(ctx)
	if stop(); errors.Is(err, errSalvageLost) {
		os.Exit(exitSalvageLost)
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

func commands() *cobra.Command {
	root := &cobra.Command{
		Use: "plinth", Short: "A drop-in replacement for etcd",
		Long:         "Plinth is a drop-in replacement for etcd. Without a command it runs a member: see plinth --help.",
		SilenceUsage: true, SilenceErrors: true,
		DisableFlagParsing: true, ValidArgsFunction: completeMemberFlags,
	}
	root.AddCommand(
		backupCommand(),
		doctorCommand(),
		historyCommand(),
		importCommand(),
		retireFailoverCommand(),
		salvageCommand(),
		snapshotCommand(),
		topCommand(),
		undoCommand(),
		verifyCommand(),
	)
	root.InitDefaultCompletionCmd()
	if completion, _, err := root.Find([]string{"completion"}); err == nil {
		completion.Example = "  source <(plinth completion bash)"
	}
	return root
}

func completeMemberFlags(_ *cobra.Command, _ []string, typed string) ([]cobra.Completion, cobra.ShellCompDirective) {
	if !strings.HasPrefix(typed, "-") {
		return nil, cobra.ShellCompDirectiveDefault
	}
	return slices.DeleteFunc(config.Flags(), func(flag string) bool { return !strings.HasPrefix(flag, typed) }), cobra.ShellCompDirectiveDefault
}

func doctorCommand() *cobra.Command {
	var options doctor.Options
	command := &cobra.Command{
		Use: "doctor [FILE...]", Short: "Say why a cluster was slow or down, from the logs of etcd or Plinth",
		Example: `  kubectl -n kube-system logs etcd-node1 | plinth doctor
  plinth doctor --format html member1.log member2.log.gz > report.html`,
		RunE: func(command *cobra.Command, files []string) error {
			options.Files = files
			return doctor.Run(command.Context(), options, os.Stdin, command.OutOrStdout(), os.Stderr)
		},
	}
	command.Flags().StringVar(&options.Format, "format", "text", "text, html or json")
	return command
}
