package archive

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"iter"
	"slices"
	"sync"

	"github.com/plinthdb/plinth/internal/backup/bucket"
	"github.com/plinthdb/plinth/internal/backup/envelope"
)

// An Archive is the backup in one bucket. It is safe for concurrent use.
type Archive struct {
	Bucket bucket.Bucket
	Key    *envelope.Key // nil for plain objects
}

// Open returns the archive at a URL. It uses no network. keyFile may be empty.
func Open(url, keyFile string) (a Archive, err error) {
	if keyFile != "" {
		if a.Key, err = envelope.ReadKeyFile(keyFile); err != nil {
			return a, err
		}
	}
	a.Bucket, err = bucket.Open(url, bucket.Options{})
	if at, _ := bucket.ParseURL(url); err == nil && !at.IsS3() {
		a.Bucket = detached{a.Bucket}
	}
	return a, err
}

// Put stores an object, whose records come from write. If write fails, no object appears.
func (a Archive) Put(ctx context.Context, h Header, write func(io.Writer) error) error {
	body, into := io.Pipe()
	var writing sync.WaitGroup
	defer writing.Wait()
	defer func() { _ = body.Close() }() // it ends a writer that the bucket has given up on
	writing.Go(func() { into.CloseWithError(a.seal(into, h, write)) })
	return a.Bucket.Put(ctx, h.Object().Name(), body)
}

func (a Archive) seal(w io.Writer, h Header, write func(io.Writer) error) error {
	header, err := appendHeader(nil, h)
	if err != nil {
		return err
	}
	buffered := bufio.NewWriterSize(w, 64<<10)
	sealed, err := envelope.Seal(buffered, a.Key)
	if err != nil {
		return err
	}
	if _, err := sealed.Write(header); err != nil {
		return err
	}
	if err := write(sealed); err != nil {
		return err
	}
	if err := sealed.Close(); err != nil {
		return err
	}
	return buffered.Flush()
}

// Check reads all of an object, and returns its header.
func (a Archive) Check(ctx context.Context, o Object) (h Header, err error) {
	err = a.read(ctx, []Object{o}, nil, func(d *decoder) error { h = d.Header; return nil })
	return h, err
}

// An ObjectError says which object could not be used.
type ObjectError struct {
	Object Object
	Err    error
}

func (e *ObjectError) Error() string { return e.Object.Name() + ": " + e.Err.Error() }
func (e *ObjectError) Unwrap() error { return e.Err }

// IsUnreadable reports whether err says that an object has arrived, but cannot be used however often it is fetched.
func IsUnreadable(err error) bool {
	return slices.ContainsFunc([]error{envelope.ErrDamaged, envelope.ErrNewer, envelope.ErrKeyNeeded, envelope.ErrWrongKey, envelope.ErrNotEncrypted},
		func(kind error) bool { return errors.Is(err, kind) })
}

// read gives each object to use in turn, and then reads whatever use has left of it, since only its end shows that it is whole.
func (a Archive) read(ctx context.Context, objects []Object, arrived func(bytes int), use func(*decoder) error) error {
	i := 0
	for body, err := range a.fetch(ctx, objects) {
		if err == nil {
			err = errors.Join(a.decode(meter{body, arrived}, objects[i], use), body.Close())
		}
		if err != nil {
			return &ObjectError{objects[i], err}
		}
		i++
	}
	return nil
}

func (a Archive) decode(body io.Reader, o Object, use func(*decoder) error) error {
	contents, err := envelope.Open(body, a.Key)
	if err != nil {
		return err
	}
	defer func() { _ = contents.Close() }() // it checks nothing
	var from io.Reader = contents
	if o.Size > smallBytes {
		ahead := readAhead(contents)
		defer ahead.close()
		from = ahead
	}
	d, err := newDecoder(from, o)
	if err == nil {
		err = use(d)
	}
	for err == nil {
		_, err = d.next()
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

const smallBytes = 1 << 20

// fetch yields the objects' bodies. A day has a hundred thousand small ones, so those are fetched ahead, side by side.
func (a Archive) fetch(ctx context.Context, objects []Object) iter.Seq2[io.ReadCloser, error] {
	const ahead = 32
	return func(yield func(io.ReadCloser, error) bool) {
		var fetching sync.WaitGroup
		defer fetching.Wait()
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		var queue []func() (io.ReadCloser, error)
		for len(objects) > 0 || len(queue) > 0 {
			for ; len(objects) > 0 && len(queue) < ahead; objects = objects[1:] {
				o := objects[0]
				get := func() (io.ReadCloser, error) { return a.Bucket.Get(ctx, o.Name()) }
				if o.Size > 0 && o.Size <= smallBytes {
					get = sync.OnceValues(func() (io.ReadCloser, error) { return a.fetchWhole(ctx, o) })
					fetching.Go(func() { _, _ = get() })
				}
				queue = append(queue, get)
			}
			if !yield(queue[0]()) {
				return
			}
			queue[0], queue = nil, queue[1:]
		}
	}
}

func (a Archive) fetchWhole(ctx context.Context, o Object) (io.ReadCloser, error) {
	body, err := a.Bucket.Get(ctx, o.Name())
	if err != nil {
		return nil, err
	}
	data, err := io.ReadAll(io.LimitReader(body, 2*o.Size)) // another member may have written the same name meanwhile
	return io.NopCloser(bytes.NewReader(data)), errors.Join(err, body.Close())
}

// A meter tells of the bytes that pass, if anybody asks.
type meter struct {
	from    io.Reader
	arrived func(bytes int)
}

func (m meter) Read(p []byte) (int, error) {
	n, err := m.from.Read(p)
	if m.arrived != nil {
		m.arrived(n)
	}
	// A connection that breaks must pass neither for the object's end nor for damage to it.
	if err != io.EOF && (errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)) { //nolint:errorlint // only the bare value is an end
		err = errors.New("the transfer broke off: " + err.Error())
	}
	return n, err
}
