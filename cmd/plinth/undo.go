package main

import (
	"crypto/tls"
	"errors"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/plinthdb/plinth/internal/format/keyspace"
	"github.com/plinthdb/plinth/internal/tool/undo"
)

func undoCommand() *cobra.Command {
	command := &cobra.Command{
		Use: "undo {--namespace NAME | --prefix PREFIX | --key KEY}", Args: cobra.NoArgs,
		Short: "Bring back a deleted Kubernetes namespace, prefix or key",
		Long: `Bring back a deleted Kubernetes namespace, prefix or key from the history of a running Plinth or etcd, or from a backup.
It prints a plan, and writes only with --apply. It overwrites no key, and can be killed and run again.
Kubernetes compacts history after five to ten minutes. After that, give --from.`,
		Example: `  plinth undo --namespace shop
  plinth undo --namespace shop --apply --cacert ca.crt --cert client.crt --key client.key
  plinth undo --namespace shop --from s3://backups/cluster1 --backup-key-file backup.key --apply
  plinth undo --prefix /config/ --to-revision 4711 --apply
  plinth undo --key /config/limit --apply`,
	}
	options := undo.Options{Settle: time.Second, Progress: showShare}
	flags, connection := command.Flags(), addConnectionFlags(command)
	flags.String("namespace", "", "the Kubernetes namespace to bring back")
	flags.String("prefix", "", "bring back the keys that start with this")
	from := addFromFlags(command)
	from.addMomentFlags(command)
	flags.StringVar(&options.EtcdPrefix, "etcd-prefix", "/registry", "kube-apiserver's flag of the same name")
	flags.BoolVar(&options.Apply, "apply", false, "carry out the plan")
	flags.StringVar(&options.Format, "format", "text", "text or json")
	timeout := flags.Duration("command-timeout", 30*time.Second, "how long to wait for each answer")
	keyFlag := flags.Lookup("key")
	keys := &keyValues{Value: keyFlag.Value}
	keyFlag.Value, keyFlag.Usage = keys, "the key to bring back or, as in etcdctl, the file of the key for --cert; may be given once for each"

	command.RunE = func(command *cobra.Command, _ []string) (err error) {
		if options.Target, err = undoTarget(flags, keys); err != nil {
			return err
		}
		if err := options.Check(); err != nil {
			return err
		}
		backup, moment, err := from.open(command)
		if err != nil {
			return err
		}
		defer backup.Close()
		options.ToRevision = moment
		client, err := connection.dial(command.Context())
		if err != nil {
			return err
		}
		defer func() { _ = client.Close() }() // every write has had its answer
		cluster := undo.NewCluster(client, *timeout)
		if backup != nil {
			return withKeyHint(undo.Run(command.Context(), backup, cluster, options, command.OutOrStdout()))
		}
		return undo.Run(command.Context(), cluster, cluster, options, command.OutOrStdout())
	}
	return command
}

// fromFlags are those with which undo and history read a backup in place of the cluster.
type fromFlags struct {
	*backupSource
	url string
}

func addFromFlags(command *cobra.Command) *fromFlags {
	f := &fromFlags{backupSource: addBackupFlags(command)}
	command.Flags().StringVar(&f.url, "from", "", "read the backup at this URL, and not the cluster's own history")
	return f
}

// open returns the backup, which is nil without --from, and the revision that the flags name, or zero.
func (f *fromFlags) open(command *cobra.Command) (*undo.Backup, keyspace.Revision, error) {
	if !command.Flags().Changed("from") {
		target, err := f.target(command)
		if err == nil && (target.Time != 0 || target.Timeline != "") {
			err = errors.New("--to-time and --timeline need --from, since only a backup has times and timelines")
		}
		return nil, target.Rev, err
	}
	c, err := f.choose(command, f.url)
	if err != nil {
		return nil, 0, err
	}
	backup, moment, err := undo.OpenBackup(command.Context(), c.timeline, c.target, func(damage error) {
		command.PrintErrf("%v; doing without that base.\n", damage)
	})
	return backup, moment, withKeyHint(err)
}

// showShare is showProgress for a caller that cannot take nil.
func showShare(label string) (show func(float64), done func()) {
	if show, done = showProgress(label); show == nil {
		show = func(float64) {}
	}
	return show, done
}

// keyValues collects the values of --key, which etcdctl uses for a file and undo for its target.
type keyValues struct {
	pflag.Value // the connection's
	given       []string
}

func (k *keyValues) Set(value string) error {
	k.given = append(k.given, value)
	return nil
}

// undoTarget reads what to bring back, and returns the flag --key to the connection.
func undoTarget(flags *pflag.FlagSet, keys *keyValues) (undo.Target, error) {
	var targets []undo.Target
	for _, scope := range []undo.Scope{undo.Namespace, undo.Prefix} {
		if flag := flags.Lookup(string(scope)); flag.Changed {
			targets = append(targets, undo.Target{Scope: scope, Name: flag.Value.String()})
		}
	}
	cert := flags.Lookup("cert").Value.String()
	if cert == "" {
		cert = os.Getenv("ETCDCTL_CERT")
	}
	file := slices.IndexFunc(keys.given, func(name string) bool { return isKeyOf(cert, name) })
	if file < 0 && cert != "" && len(targets)+len(keys.given) > 1 && os.Getenv("ETCDCTL_KEY") == "" {
		file = len(keys.given) - 1 // a wrong file, and connecting will say what is wrong with it
	}
	flag := flags.Lookup("key")
	flag.Value, flag.Changed = keys.Value, false
	for i, name := range keys.given {
		if i != file {
			targets = append(targets, undo.Target{Scope: undo.Key, Name: name})
		} else if err := flags.Set("key", name); err != nil {
			return undo.Target{}, err
		}
	}
	if len(targets) != 1 {
		return undo.Target{}, errors.New("say what to bring back, with exactly one of --namespace, --prefix and --key")
	}
	return targets[0], nil
}

func isKeyOf(cert, name string) bool {
	const keyBytesMax = 1 << 20
	if info, err := os.Stat(name); cert == "" || err != nil || !info.Mode().IsRegular() || info.Size() > keyBytesMax {
		return false
	}
	_, err := tls.LoadX509KeyPair(cert, name)
	return err == nil
}
