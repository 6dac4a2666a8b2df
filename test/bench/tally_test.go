//go:build linux

package bench

import (
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

// A tally counts one repeated field of a response without decoding it,
// so that the load generator leaves the shared cores to the server.
type tally struct {
	field      protowire.Number
	count      int
	last, rest []byte // the field's last element, and all other fields
}

type tallyCodec struct{}

func (tallyCodec) Name() string { return "proto" }

func (tallyCodec) Marshal(v any) (mem.BufferSlice, error) {
	data, err := proto.Marshal(v.(proto.Message))
	return mem.BufferSlice{mem.SliceBuffer(data)}, err
}

func (tallyCodec) Unmarshal(data mem.BufferSlice, v any) error {
	buffer := data.MaterializeToBuffer(mem.DefaultBufferPool())
	defer buffer.Free()
	t := v.(*tally)
	t.count, t.rest = 0, t.rest[:0]
	var last []byte
	for wire := buffer.ReadOnlyData(); len(wire) > 0; {
		number, _, length := protowire.ConsumeField(wire)
		if length < 0 {
			return protowire.ParseError(length)
		}
		if number == t.field {
			t.count++
			last, _ = protowire.ConsumeBytes(wire[protowire.SizeTag(number):])
		} else {
			t.rest = append(t.rest, wire[:length]...)
		}
		wire = wire[length:]
	}
	t.last = append(t.last[:0], last...)
	return nil
}
