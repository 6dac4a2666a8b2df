package bucket

import (
	"bytes"
	"context"
	"crypto/md5"
	"encoding/base64"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/minio/minio-go/v7"
)

// S3 allows 10,000 parts, and some servers want them all of one size. So parts grow only
// in an object that would soon not fit otherwise. The largest object has 390 GiB.
const (
	partBytes      = 16 << 20
	largePartBytes = 64 << 20
	largeFromPart  = 5001
	maxParts       = 10000

	smallBytes    = 1 << 20
	abortPatience = 5 * time.Second
)

// spareParts saves a busy member from making and clearing megabytes for each object.
var spareParts = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// Put sends parts by itself. For a body of unknown length the library would make three
// requests and allocate a whole part, however small the body is.
//
// An MD5 sum protects each request, in place of signed chunks: several servers reject those,
// and a bucket that locks its objects demands the sum.
func (s *s3Bucket) Put(ctx context.Context, name string, body io.Reader) error {
	if err := admit(ctx, name); err != nil {
		return err
	}
	body = contextReader{ctx, body}
	part := spareParts.Get().(*bytes.Buffer)
	more, err := fill(part, body, smallBytes)
	for size := 4 * smallBytes; more && size <= partBytes; size *= 4 {
		more, err = fillPart(part, body, size)
	}
	if more {
		err = s.putInParts(ctx, s.prefix+name, part, body)
	} else if err == nil {
		data := part.Bytes()
		_, err = s.core.PutObject(ctx, s.bucket, s.prefix+name, bytes.NewReader(data), int64(len(data)), sum(data), "",
			minio.PutObjectOptions{DisableContentSha256: true})
	}
	if err != nil {
		return s.failed("put", name, err) // a request that has failed may still be reading the part
	}
	part.Reset()
	spareParts.Put(part)
	return nil
}

// fill reads until part holds size bytes, and reports whether body may have more.
// io.ReadFull would not do, since it confuses a short body with one that fails as truncated.
func fill(part *bytes.Buffer, body io.Reader, size int) (more bool, err error) {
	_, err = part.ReadFrom(io.LimitReader(body, int64(size-part.Len())))
	return err == nil && part.Len() == size, err
}

// fillPart is fill with one allocation, where growing by steps would end at twice the size.
func fillPart(part *bytes.Buffer, body io.Reader, size int) (more bool, err error) {
	part.Grow(size - part.Len() + bytes.MinRead)
	return fill(part, body, size)
}

func sum(data []byte) string {
	digest := md5.Sum(data)
	return base64.StdEncoding.EncodeToString(digest[:])
}

// putInParts sends the part that has been read, and then the rest.
func (s *s3Bucket) putInParts(ctx context.Context, key string, part *bytes.Buffer, rest io.Reader) error {
	upload, err := s.core.NewMultipartUpload(ctx, s.bucket, key, minio.PutObjectOptions{})
	if err != nil {
		return err
	}
	parts, err := s.sendParts(ctx, key, upload, part, rest)
	if err == nil {
		_, err = s.core.CompleteMultipartUpload(ctx, s.bucket, key, upload, parts, minio.PutObjectOptions{})
	}
	if err != nil {
		// The server keeps the parts until it is told otherwise, also if the caller has given up.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortPatience)
		defer cancel()
		_ = s.core.AbortMultipartUpload(ctx, s.bucket, key, upload) // the first failure is the one to report
	}
	return err
}

func (s *s3Bucket) sendParts(ctx context.Context, key, upload string, part *bytes.Buffer, rest io.Reader) ([]minio.CompletePart, error) {
	var parts []minio.CompletePart
	for number, more := 1, true; part.Len() > 0; number++ {
		if number > maxParts {
			return nil, fmt.Errorf("the object needs more than the %d parts that S3 allows", maxParts)
		}
		data := part.Bytes()
		sent, err := s.core.PutObjectPart(ctx, s.bucket, key, upload, number, bytes.NewReader(data), int64(len(data)),
			minio.PutObjectPartOptions{Md5Base64: sum(data), DisableContentSha256: true})
		if err != nil {
			return nil, err
		}
		parts = append(parts, minio.CompletePart{PartNumber: number, ETag: sent.ETag})
		if part.Reset(); !more {
			break
		}
		size := partBytes
		if number+1 >= largeFromPart {
			size = largePartBytes
		}
		if more, err = fillPart(part, rest, size); err != nil {
			return nil, err
		}
	}
	return parts, nil
}
