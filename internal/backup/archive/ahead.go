package archive

import "io"

// An aheadReader reads its source in a goroutine, a few chunks before they are asked for. Decrypting
// and decompressing are about half the work of a restore, and so get a processor of their own.
type aheadReader struct {
	full, spare chan []byte
	stop        chan struct{}
	err         error // the source's; set before full is closed

	chunk, unread []byte
}

func readAhead(source io.Reader) *aheadReader {
	const chunks, chunkBytes = 4, 128 << 10
	r := &aheadReader{full: make(chan []byte, chunks), spare: make(chan []byte, chunks), stop: make(chan struct{})}
	for range chunks {
		r.spare <- make([]byte, chunkBytes)
	}
	go func() {
		defer close(r.full)
		for r.err == nil {
			select {
			case <-r.stop:
				return
			case chunk := <-r.spare:
				var n int
				n, r.err = source.Read(chunk[:chunkBytes])
				r.full <- chunk[:n]
			}
		}
	}()
	return r
}

func (r *aheadReader) Read(p []byte) (int, error) {
	for len(r.unread) == 0 {
		if r.chunk != nil {
			r.spare <- r.chunk
		}
		if r.chunk = <-r.full; r.chunk == nil {
			return 0, r.err
		}
		r.unread = r.chunk
	}
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

// close returns once the source is no longer in use.
func (r *aheadReader) close() {
	close(r.stop)
	for range r.full { //nolint:revive // it waits for the channel's end
	}
}
