package plinth_test

import (
	"context"
	"fmt"
	"log"
	"os"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/plinthdb/plinth"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func Example() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "plinth")
	check(err)
	defer func() { check(os.RemoveAll(dir)) }()

	member, err := plinth.Start(ctx, plinth.Config{Dir: dir})
	check(err)
	defer func() { check(member.Close()) }()

	client, err := clientv3.New(clientv3.Config{Endpoints: member.Endpoints()})
	check(err)
	defer func() { _ = client.Close() }()

	_, err = client.Put(ctx, "greeting", "hello")
	check(err)
	got, err := client.Get(ctx, "greeting")
	check(err)
	fmt.Printf("%s\n", got.Kvs[0].Value)
	// Output: hello
}

// Any flag of the plinth command configures an embedded member.
func ExampleStart_flags() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "plinth")
	check(err)
	defer func() { check(os.RemoveAll(dir)) }()

	member, err := plinth.Start(ctx, plinth.Config{Dir: dir, Flags: []string{"--name=cache", "--auto-compaction-retention=1h"}})
	check(err)
	defer func() { check(member.Close()) }()

	client, err := clientv3.New(clientv3.Config{Endpoints: member.Endpoints()})
	check(err)
	defer func() { _ = client.Close() }()

	list, err := client.MemberList(ctx)
	check(err)
	fmt.Println(list.Members[0].Name)
	// Output: cache
}
