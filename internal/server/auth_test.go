package server

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/metadata"
)

const (
	secret = "hush-hush"
	denied = "error etcdserver: permission denied"
)

var tokenField = regexp.MustCompile(`token:"(.*)"`)

func (m *member) login(user string) (_ *member, token string) {
	m.t.Helper()
	answer := m.answer(fmt.Sprintf(`Authenticate name:%q password:%q`, user, secret), "token:")
	found := tokenField.FindStringSubmatch(answer)
	if found == nil {
		m.t.Fatal(answer)
	}
	return m.with(metadata.AppendToOutgoingContext(m.ctx, "token", found[1])), found[1]
}

// startGuarded makes the user "some", who may read r, write w, and do both to b, and the user
// "none". The key x is on lease 1, and the key r on lease 2.
func startGuarded(t *testing.T, flags ...string) (anonymous *member) {
	m := startOne(t, flags...)
	for _, user := range []string{"root", "some", "none"} {
		m.must(fmt.Sprintf(`UserAdd name:%q password:%q`, user, secret), fmt.Sprintf(`RoleAdd name:%q`, user), fmt.Sprintf(`UserGrantRole user:%q role:%[1]q`, user))
	}
	for key, kind := range map[string]string{"r": "READ", "w": "WRITE", "b": "READWRITE"} {
		m.must(fmt.Sprintf(`RoleGrantPermission name:"some" perm:{key:%q permType:%s}`, key, kind))
	}
	m.must(`LeaseGrant ID:1 TTL:600`, `LeaseGrant ID:2 TTL:600`, `Put key:"x" lease:1`, `Put key:"r" lease:2`, `AuthEnable`)
	return m
}

func TestEveryCallIsRefusedWithoutPermission(t *testing.T) {
	t.Parallel()
	anonymous := startGuarded(t)
	none, _ := anonymous.login("none")
	forged := anonymous.with(metadata.AppendToOutgoingContext(anonymous.ctx, "plinth-user-bin", "root"))
	guessed := anonymous.with(metadata.AppendToOutgoingContext(anonymous.ctx, "token", "guess.1"))
	public := []string{"Authenticate", "AuthStatus", "HealthCheck", "HealthList", "HealthWatch"}
	forAnyUser := []string{"LeaseGrant", "MemberList", "Status"}
	const key, leader = `key:"x"`, `leader:{name:"x" key:"x" rev:2 lease:1}`
	requests := map[string]string{
		"Range": key, "RangeStream": key, "Put": key, "DeleteRange": key, "Unlock": key, "Txn": `compare:{key:"x"}`, "Watch": `create_request:{key:"x"}`,
		"LeaseGrant": "TTL:600", "LeaseRevoke": "ID:1", "LeaseKeepAlive": "ID:1", "LeaseTimeToLive": "ID:1 keys:true", "Alarm": "action:ACTIVATE alarm:CORRUPT",
		"UserGet": `name:"root"`, "RoleGet": `role:"root"`, "Lock": `name:"x" lease:1`, "Campaign": `name:"x" lease:1`,
		"Leader": `name:"x"`, "Observe": `name:"x"`, "Proclaim": leader, "Resign": leader,
	}
	for name := range anonymous.methods() {
		if slices.Contains(public, name) {
			continue
		}
		for caller, want := range map[*member]string{anonymous: "user name is empty", forged: "user name is empty", guessed: "invalid auth token", none: "permission denied"} {
			if caller == none && slices.Contains(forAnyUser, name) {
				want = "header"
			}
			if got := caller.call(name + " " + requests[name]); !strings.Contains(got, want) {
				t.Errorf("%s: got %s, want %s", name, got, want)
			}
		}
	}
	root, _ := anonymous.login("root")
	root.expect(`Range key:"x"`, "header:{revision:3} kvs")
}

func TestEveryWayToAKeyNeedsItsPermission(t *testing.T) {
	t.Parallel()
	some, _ := startGuarded(t).login("some")
	for _, c := range []struct {
		call, op, request string
		allowed           string // the keys
	}{
		{"Range", "request_range", "", "rb"},
		{"Range", "request_range", "serializable:true count_only:true", "rb"},
		{"Range", "request_range", `range_end:"\0"`, ""},
		{"RangeStream", "", "", "rb"},
		{"RangeStream", "", `range_end:"z"`, ""},
		{"Put", "request_put", "", "wb"},
		{"Put", "request_put", "prev_kv:true", "b"},
		{"Put", "request_put", "lease:1", ""},
		{"Put", "request_put", "lease:2", ""},
		{"DeleteRange", "request_delete_range", "", "wb"},
		{"DeleteRange", "request_delete_range", "prev_kv:true", "b"},
		{"DeleteRange", "request_delete_range", `range_end:"\0"`, ""},
		{"", "compare", "", "rb"},
		{"", "compare", `range_end:"\0"`, ""},
	} {
		for _, key := range "rwbx" {
			request, want := fmt.Sprintf(`key:"%c" %s`, key, c.request), denied
			if strings.ContainsRune(c.allowed, key) {
				want = "header"
			}
			if c.call != "" {
				some.expect(c.call+" "+request, want)
			}
			txns := []string{"success:{" + c.op + ":{" + request + "}}", "failure:{" + c.op + ":{" + request + "}}"}
			if c.op == "compare" {
				txns = []string{"compare:{" + request + "}"}
			} else if c.op == "" {
				continue
			}
			for _, txn := range txns {
				some.expect("Txn "+txn, want)
				some.expect("Txn failure:{request_txn:{"+txn+`}} success:{request_put:{key:"b"}}`, want)
			}
		}
	}
	for _, line := range []string{`LeaseRevoke ID:2`, `LeaseKeepAlive ID:2`, `LeaseTimeToLive ID:1 keys:true`, `LeaseLeases`} {
		some.expect(line, denied)
	}
	some.expect(`LeaseTimeToLive ID:2 keys:true`, `keys:"r"`)
	for _, span := range []string{`key:"w"`, `key:"r" range_end:"\0"`, `range_end:"\0"`} {
		some.expect("Watch create_request:{"+span+"}", "permission denied")
	}
}

func TestRevokingTakesEffectAtOnce(t *testing.T) {
	t.Parallel()
	for _, revoke := range []string{`RoleRevokePermission role:"some" key:"b"`, `UserRevokeRole name:"some" role:"some"`, `RoleDelete role:"some"`} {
		m := startGuarded(t)
		root, _ := m.login("root")
		some, _ := m.login("some")
		some.must(`LeaseGrant ID:3 TTL:600`, `Put key:"b" lease:3`)
		watch, renewals := some.stream(`Watch create_request:{key:"b"}`).expect("created"), some.stream("LeaseKeepAlive ID:3").expect("TTL:600")
		root.must(revoke, `Put key:"b" value:"unseen" lease:3`)
		watch.expect("canceled:true")
		renewals.send("ID:3")
		renewals.expect("error etcdserver:")
		some.expect(`Range key:"b"`, "error etcdserver:")
		some.expect(`Put key:"b"`, "error etcdserver:")
	}
}

func TestEnablingAuthEndsAnonymousWatches(t *testing.T) {
	t.Parallel()
	m := startGuarded(t)
	root, _ := m.login("root")
	root.must("AuthDisable")
	watch := m.stream(`Watch create_request:{key:"b"}`).expect("created")
	m.must("AuthEnable")
	root, _ = m.login("root")
	root.must(`Put key:"b"`)
	watch.expect(credentialEnded)
}

func TestNoSecretOrValueIsLogged(t *testing.T) {
	t.Parallel()
	m := startGuarded(t, "--warning-apply-duration=1ns", "--warning-unary-request-duration=1ns")
	root, token := m.login("root")
	root.must(`Put key:"logged" value:"`+secret+`"`, `Range key:"logged"`, `UserChangePassword name:"some" password:"`+secret+`"`,
		`Txn compare:{key:"logged" target:VALUE value:"`+secret+`"} success:{request_put:{key:"k" value:"`+secret+`"}}`)
	m.expect(`Authenticate name:"none" password:"`+secret+`?"`, "error authentication failed")
	m.stop()
	log := m.logged.String()
	if !strings.Contains(log, "logged") || strings.Contains(log, secret) || strings.Contains(log, token) || strings.Contains(log, "$2a$") {
		t.Fatal("the log must name slow requests' keys, and hold no value, password, hash or token")
	}
}
