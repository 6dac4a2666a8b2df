package archive

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"testing"
	"testing/iotest"
)

func TestReadAheadGivesEveryByteAndThenTheError(t *testing.T) {
	want := make([]byte, 1<<20+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(want)
	broken := errors.New("broken")
	r := readAhead(iotest.DataErrReader(io.MultiReader(bytes.NewReader(want), iotest.ErrReader(broken))))
	got, err := io.ReadAll(r)
	if r.close(); !bytes.Equal(got, want) || !errors.Is(err, broken) {
		t.Errorf("got %d bytes of %d, and %v", len(got), len(want), err)
	}
	source := bytes.NewReader(want)
	if readAhead(source).close(); source.Len() == 0 {
		t.Error("it has read all of a source that nobody asked for")
	}
}
