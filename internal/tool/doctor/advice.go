package doctor

// A product is the server that advice is for. A cluster that has both gets etcd's, which harms no Plinth member.
type product uint8

const (
	etcd product = iota
	plinth
)

// An explanation is the words for a cause. Stalls have their reasoning in the rule that explains them.
type explanation struct {
	title, reasoning string
	advice           []string
	plinthAdvice     []string // if it differs
}

func (x explanation) adviceFor(p product) []string {
	if p == plinth && x.plinthAdvice != nil {
		return x.plinthAdvice
	}
	return x.advice
}

const (
	replaceMember = "If the other members have a quorum, replace that one: etcdctl member remove ID, etcdctl member add NAME --peer-urls URL, " +
		"and start it on an empty directory with --initial-cluster-state=existing."
	repairOrReplace = "With a quorum of other members, it repairs itself once it runs, unless it has --self-repair=false or no other voter runs this release of Plinth. " +
		"Then replace it: etcdctl member remove ID, etcdctl member add NAME --peer-urls URL, and start it on an empty directory with --initial-cluster-state=existing."
	lastCopy   = "If no sound member is left, restore with plinth backup restore or plinth snapshot restore. With no backup, plinth salvage DATA_DIR FILE saves what is sound."
	checkMount = "Check that --data-dir is right and that its disk is mounted: findmnt -T DATA_DIR."
	findQuorum = "See who answers: etcdctl endpoint status --endpoints with every member's URL. Start those that are down, and run this command on their logs."
)

// Advice never has text from a log in it, so a command that is copied from a report is safe to run.
var explanations = map[cause]explanation{
	causeDisk: {title: "a slow disk", advice: []string{
		"Watch etcd_disk_wal_fsync_duration_seconds (p99 should be under 10 ms) and iostat -x 1.",
		"Give the data directory an SSD of its own, away from image pulls, logs and backups."}},
	causeLarge: {title: "large values or lists", advice: []string{
		"Find the client (under Kubernetes, in the audit log); have it page its lists, or watch.",
		"Delete objects that have piled up, and keep large values out of the store."}},
	causeCPU: {title: "a starved CPU", advice: []string{
		"Check CPU throttling, steal time and swapping on that host (cpu.stat, vmstat 1).",
		"Remove the server's CPU limit, or move busy neighbours away."}},
	causeNetwork: {title: "the network between members", advice: []string{
		"Check etcd_network_peer_round_trip_time_seconds, packet loss and the peer port's firewall.",
		"Keep --heartbeat-interval near the round trip, and --election-timeout ten times that."}},
	causeElections: {title: "leader elections", advice: []string{
		"Read the old leader's log at those times: look for a restart, a kill or a stall.",
		"Run this command on all members' logs together."}},
	causeDefrag: {title: "defragmentation", advice: []string{
		"Defragment one member at a time, at a quiet hour, the leader last."}},
	causeUnknown: {title: "a failed health check", advice: []string{
		"Check that a quorum is up: etcdctl endpoint status --cluster."}},

	causeQuota: {
		title: "the storage quota", reasoning: "The store reached its quota. It refuses new data until the alarm is disarmed.",
		advice: []string{
			"Delete what is not needed, then run etcdctl compact, etcdctl defrag and etcdctl alarm disarm.",
			"If the data is all needed, raise --quota-backend-bytes."},
		plinthAdvice: []string{
			"See what fills the store with plinth top. Delete what is not needed, then run etcdctl compact REVISION and etcdctl alarm disarm.",
			"If the data is all needed, raise --quota-backend-bytes."}},
	causeCorrupt: {
		title: "a corruption alarm", reasoning: "Members disagree about their data, and the cluster refuses requests.",
		advice: []string{"Find the odd member with etcdctl endpoint hashkv --cluster, replace it, then disarm the alarm."}},
	causeDiskFull: {
		title: "a full disk", reasoning: "The server reported that its disk is full, or nearly so.",
		advice: []string{"Find the file system with df -h DATA_DIR. Free space on it, or grow it, but delete nothing in the data directory."}},
	causeMemory: {
		title: "too little memory", reasoning: "The server reported that its memory is full, or nearly so.",
		advice: []string{"Raise the server's memory limit, or delete and compact data."}},
	causeBacklog: {
		title: "a backlog of writes", reasoning: "Writes arrived faster than the disk took them, until the backlog passed its budget.",
		advice: []string{"Check the data disk with iostat -x 1, and find the client that writes most."}},
	causeOverload: {
		title: "more calls than the member could take", reasoning: "The member refused calls, because too many were waiting already, or its memory could not hold them.",
		advice: []string{"Find the busiest client with plinth top --sort sent. Have it page its lists and open fewer streams, or raise the member's memory limit."}},
	causeClock: {
		title: "clock drift", reasoning: "Members' clocks differ by over a second, so their logs do not line up here either.",
		advice: []string{"Check time synchronisation on every member."}},

	causePort: {
		title: "a port in use", reasoning: "The member could not start, because another process listens on one of its addresses.",
		advice: []string{"Find that process with ss -ltnp. It is often an earlier copy of the member. Stop it, or change this member's --listen flags."}},
	causeLocked: {
		title: "a data directory in use", reasoning: "The member could not start, because another process holds its files.",
		advice: []string{"Find that process with lsof +D DATA_DIR. Stop it, or give this member a --data-dir of its own."}},
	causePermissions: {
		title: "files that the member may not use", reasoning: "The member stopped, because the system refused it a file or a port.",
		advice: []string{"Compare the owner and mode in namei -l PATH with the user that runs the member, and check that the mount is writable."}},
	causeSettings: {
		title: "wrong settings", reasoning: "The member refused to start with its flags, variables or configuration file.",
		advice: []string{"Correct the setting that the line names. Under kubeadm it is in /etc/kubernetes/manifests/etcd.yaml.",
			"For a member that joins, compare its --name, peer URLs and --initial-cluster with etcdctl member list."}},
	causeCertificate: {
		title:     "a certificate or TLS fault",
		reasoning: "A certificate was refused or could not be used. A 'remote error' is the other end refusing this member's certificate.",
		advice: []string{
			"Check both ends with openssl x509 -in FILE -noout -dates -issuer -ext subjectAltName, and check their clocks. Under kubeadm: kubeadm certs check-expiration.",
			"Renew what has expired (kubeadm certs renew all), or issue it from the CA that the other end trusts, and restart the clients that use it."}},
	causeClusterID: {
		title:     "a cluster ID mismatch",
		reasoning: "Members that should be one cluster belong to two, and ignore each other. One was founded with another --initial-cluster or token, or was restored alone.",
		advice: []string{
			"Find the odd member: etcdctl endpoint status -w fields --endpoints with every member's URL shows each ClusterID. Keep a copy of its data directory.",
			replaceMember}},
	causeRemoved: {
		title: "a removed member", reasoning: "This member was removed from its cluster, and can never rejoin with this data directory.",
		advice: []string{
			"Confirm it with etcdctl member list on another member. If the removal was meant, stop restarting this one.",
			"To bring it back, run etcdctl member add NAME --peer-urls URL, and start it on an empty directory with --initial-cluster-state=existing."}},
	causeLostData: {
		title:        "an emptied or outdated data directory",
		reasoning:    "The cluster knows the member, but its data directory lacks what it has acknowledged: it was emptied, set back or copied.",
		advice:       []string{checkMount, replaceMember},
		plinthAdvice: []string{checkMount, repairOrReplace}},
	causeDiverged: {
		title: "members whose data differs", reasoning: "Members that have applied the same entries hold different data.",
		advice: []string{"Find the odd member with etcdctl endpoint hashkv --cluster, and keep a copy of its data directory.", replaceMember},
		plinthAdvice: []string{
			"A Plinth member that differs from a majority stops serving, and repairs itself. Start any member that is down, so that there is a majority.",
			"If none does, find the odd member with etcdctl endpoint hashkv --cluster, and keep a copy of its data directory.", replaceMember}},
	causeHistory: {
		title:     "members of different histories",
		reasoning: "Members have the same cluster ID, but not the same past, and refuse each other. Some were restored and others not, or from different backups.",
		advice:    []string{"To go back to a backup, stop every member, and run plinth snapshot restore with the same file on each.", replaceMember}},
	causeDamaged: {
		title: "damaged data", reasoning: "The member's files are damaged or incomplete, so it cannot run on them.",
		advice: []string{
			"Keep a copy of the data directory, and look for disk errors in dmesg.", replaceMember,
			"Otherwise restore a backup: etcdutl snapshot restore FILE --data-dir NEW_DIR."},
		plinthAdvice: []string{
			"Keep a copy of the data directory, and look for disk errors in dmesg. plinth verify DATA_DIR checks all its files.", repairOrReplace, lastCopy}},
	causeRestore: {
		title:     "an empty data directory beside a backup",
		reasoning: "The member has no data and no peer answers, but its backup holds a cluster. It stopped, so as not to serve an empty one.",
		advice: []string{checkMount + " If other members still have their data, start them first.",
			"Otherwise run the plinth backup restore command at the end of that line of the log. Restore every member before you start any."}},
	causeNoPeer: {
		title: "no cluster to join", reasoning: "The member has no data, and is set to join a cluster that exists. None of the members in its --initial-cluster answered.",
		advice: []string{checkMount, "Start the other members, and check the way to their peer ports. If they have all lost their data, restore a backup or a snapshot."}},
	causeRepair: {
		title:     "a member's repair of itself",
		reasoning: "A member's files were lost or damaged, or its data differed. It gets them back from the other members, and serves no client until then.",
		advice: []string{
			"The repair needs no command. Until it is done, that member's /readyz says what it is doing or waiting for.",
			"Find out why it was needed: look for disk errors in dmesg, and check the mount with findmnt -T DATA_DIR."}},
	causeRepairAlone: {
		title:     "a repair that waits for a majority",
		reasoning: "The member needs a repair, but the others alone are no healthy majority. It changes nothing and serves nothing, since its files may be the last copy.",
		advice: []string{"Start the other members, and check the way to their peer ports. The repair then goes on by itself.",
			"Only if a majority is gone for good, copy a sound member's data directory, and start it once with --force-new-cluster.", lastCopy}},
	causeRepairLimit: {
		title:     "too many repairs of one member",
		reasoning: "The member has been repaired as often as it may be in a day, and waits. Its disk is probably failing, or is not mounted at boot.",
		advice: []string{"Look for disk errors in dmesg, and check the mount with findmnt -T DATA_DIR.",
			"The repair goes on at the time in that line. You need not wait for that once the disk is mended. " + replaceMember}},
	causeDenied: {
		title: "callers that were turned away", reasoning: "The member refused these callers, for want of a login, a permission or an allowed origin. That is no fault of the member.",
		advice: []string{"If the caller should be let in, check its password or certificate, and its roles: etcdctl user get NAME --detail. For a web page, see --cors and --host-whitelist."}},
	causeCrash: {
		title: "a fatal error or a panic", reasoning: "The member stopped with these words. Their cause is not one that this command knows.",
		advice: []string{"Read the log around that line. After a panic, the stack below it is what a bug report needs."}},
	causeNoQuorum: {
		title:     "no quorum",
		reasoning: "The member had no leader, and could not elect one: it did not reach a majority. It served no write and no linearizable read.",
		advice: []string{findQuorum, "If they run, check the way to their peer ports.",
			"Only if a majority is gone for good, copy a survivor's data directory, and start it once with --force-new-cluster."}},
	causeMemberDown: {
		title:     "a member that was down",
		reasoning: "A peer's host closed or refused connections, so the network worked and the process was not running.",
		advice:    []string{findQuorum}},
	causeKilled: {
		title:     "a member that was killed",
		reasoning: "The member started again, and had logged no stop. It was killed, as for lack of memory, or its host went down, or part of the log is missing.",
		advice:    []string{"Look for the killer in journalctl -k, or under 'Last State' in kubectl -n kube-system describe pod POD."}},
	causeErrors: {
		title: "errors of an unknown kind", reasoning: "The log has these warnings or errors. Their cause is not one that this command knows.",
		advice: []string{"Read the log around those lines, and check the cluster with etcdctl endpoint health --cluster."}},
	causeUnreadable: {
		title: "a log that is mostly unreadable", reasoning: "Most lines are cut off or in an unknown form, so what was read says little about the rest.",
		advice: []string{"Fetch the log again, with whole lines: journalctl --no-pager -o cat -u UNIT > FILE, or kubectl logs POD > FILE."}},
}
