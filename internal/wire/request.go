package wire

import "google.golang.org/protobuf/encoding/protowire"

// RequestID returns the ID in the header of an encoded InternalRaftRequest, or zero, without decoding the rest.
func RequestID(data []byte) uint64 {
	const headerField, idField = 100, 1
	header, _ := protowire.ConsumeBytes(field(data, headerField))
	id, _ := protowire.ConsumeVarint(field(header, idField))
	return id
}

// field returns message from the value of one of its fields onward, or nil.
func field(message []byte, wanted protowire.Number) []byte {
	for len(message) > 0 {
		number, kind, n := protowire.ConsumeTag(message)
		if n < 0 {
			return nil
		} else if message = message[n:]; number == wanted {
			return message
		}
		if n = protowire.ConsumeFieldValue(number, kind, message); n < 0 {
			return nil
		}
		message = message[n:]
	}
	return nil
}
